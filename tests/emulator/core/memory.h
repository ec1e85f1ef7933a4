// Loads, stores, atomics and asynchronous copies.
#pragma once
#include "checks.h"
#include "movement.h"

inline void load(Machine& m) {
  const Instruction& in = *m.in;
  const u32 size = bits_of(in.type) / 8, bytes = size * in.n;
  const Extend extend(in.type);
  u32 offsets[32];
  Sectors sectors;
  m.lanes([&](int l) {
    const u64 address = m.reg(in.outputs)[l] + in.offset;
    const u8* from = (const u8*)address;
    if (in.space == Space::PARAM)
      from = m.parameters + address;
    else if (in.space == Space::SHARED)
      from = read_shared(m, offsets[l] = shared_offset(m, address, bytes), bytes);
    else
      touch_global(m, address, bytes, bytes), sectors.add(address);
    for (int i = 0; i < in.n; i++) {
      u64 value = 0;
      memcpy(&value, from + i * size, size);
      m.reg(i)[l] = extend(value);
    }
  });
  if (in.space == Space::SHARED) count_conflicts(m, offsets, m.mask, bytes);
  m.counters.global_sectors_read += sectors.count;
}

inline void store(Machine& m) {
  const Instruction& in = *m.in;
  const u32 size = bits_of(in.type) / 8, bytes = size * in.n;
  u32 offsets[32];
  Sectors sectors;
  m.lanes([&](int l) {
    const u64 address = m.reg(0)[l] + in.offset;
    u8 data[64];
    for (int i = 0; i < in.n; i++) memcpy(data + i * size, &m.reg(1 + i)[l], size);
    if (in.space == Space::SHARED)
      write_shared(m, offsets[l] = shared_offset(m, address, bytes), data, bytes);
    else
      touch_global(m, address, bytes, bytes, data), sectors.add(address);
  });
  if (in.space == Space::SHARED) count_conflicts(m, offsets, m.mask, bytes);
  m.counters.global_sectors_written += sectors.count;
}

inline void atomic(Machine& m) {
  const Instruction& in = *m.in;
  const u32 size = bits_of(in.type) / 8, bytes = size * in.n;
  const Extend extend(in.type);
  Sectors sectors;
  m.lanes([&](int l) {
    const u64 address = m.reg(in.outputs)[l] + in.offset;
    m.holds_lock |= in.mode == Mode::CAS || in.mode == Mode::EXCH;
    touch_global(m, address, bytes, bytes);  // like reads, atomics race only with plain writes
    for (int i = 0; i < in.n; i++) {
      u64 old = 0, given = m.reg(in.outputs + 1 + i)[l], next;
      memcpy(&old, (u8*)address + i * size, size);
      if (in.mode == Mode::CAS)
        next = extend(old) == extend(given) ? m.reg(3)[l] : old;
      else
        next = combine(in.mode, in.type, old, given);
      memcpy((u8*)address + i * size, &next, size);
      m.reg(i)[l] = old;
    }
    sectors.add(address), m.counters.global_bytes_written += bytes;
  });
  m.counters.global_sectors_written += sectors.count;
}

// The data lands at once, but its place is out of bounds for everyone until the wait.
inline void start_copy(Machine& m) {
  const Instruction& in = *m.in;
  u32 offsets[32];
  Sectors sectors;
  m.lanes([&](int l) {
    const u64 address = m.reg(1)[l] + in.offset2;
    const u32 read = m.reg(2)[l];
    u8 data[16] = {};
    if (read > in.n) m.stop(Kind::GLOBAL_BOUNDS, "a source size of %lu", read);
    if (read)
      touch_global(m, address, read, in.n), sectors.add(address), memcpy(data, (u8*)address, read);
    offsets[l] = shared_offset(m, m.reg(0)[l] + in.offset, in.n);
    write_shared(m, offsets[l], data, in.n, true);
    m.warp->copies.open.emplace_back(offsets[l], in.n);
  });
  count_conflicts(m, offsets, m.mask, in.n);
  m.counters.global_sectors_read += sectors.count;
}

inline void wait_for_copies(Machine& m) {
  m.warp->copies.wait(m.in->n, [&](u32 offset, u32 bytes) {
    m.cells.each(offset, bytes, [&](SharedCell& cell, u32 at, u32) {
      cell.copies--, cell.written_at = m.fences, cell.last_writer = m.warp->index;
      note_write(m, cell, false, Kind::SHARED_RACE, at);
    });
  });
}

// ldmatrix and stmatrix: lane 8i + r names row r of matrix i.
inline void move_matrices(Machine& m) {
  const Instruction& in = *m.in;
  const bool loading = in.op == Op::LDMATRIX;
  u32 offsets[32];
  for (int l = 0; l < 8 * in.n; l++)
    offsets[l] = shared_offset(m, m.reg(in.outputs)[l] + in.offset, 16);
  for (int i = 0; i < in.n; i++) {
    uint16_t tile[8][8];
    auto element = [&](int l, int half) -> uint16_t& {
      int row = l / 4, column = l % 4 * 2 + half;
      return in.flags & Flag::TRANS ? tile[column][row] : tile[row][column];
    };
    u64* values = m.reg(i + !loading);
    if (loading) {
      for (int r = 0; r < 8; r++) memcpy(tile[r], read_shared(m, offsets[8 * i + r], 16), 16);
      for (int l = 0; l < 32; l++) values[l] = element(l, 0) | u32(element(l, 1)) << 16;
    } else {
      for (int l = 0; l < 32; l++) element(l, 0) = values[l], element(l, 1) = values[l] >> 16;
      for (int r = 0; r < 8; r++) write_shared(m, offsets[8 * i + r], (u8*)tile[r], 16);
    }
  }
  count_conflicts(m, offsets, low_bits(8 * in.n), 16);
}
