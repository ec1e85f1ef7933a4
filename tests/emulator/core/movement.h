// Moving values between registers and between lanes.
#pragma once
#include "integers.h"

inline void move(Machine& m) {
  const Instruction& in = *m.in;
  const int parts = in.operands - 1, bits = bits_of(in.type) / parts;
  u64 *d = m.reg(0), *a = m.reg(in.outputs);
  if (in.op == Op::MOV) return m.lanes([&](int l) { d[l] = a[l]; });
  if (in.op == Op::SELP) {
    u64 *b = m.reg(2), *choice = m.reg(3);
    return m.lanes([&](int l) { d[l] = choice[l] & 1 ? a[l] : b[l]; });
  }
  m.lanes([&](int l) {
    u64 whole = in.op == Op::PACK ? 0 : a[l];
    for (int i = 0; i < parts; i++)
      if (in.op == Op::PACK)
        whole |= (m.reg(1 + i)[l] & low_bits(bits)) << bits * i;
      else
        m.reg(i)[l] = whole >> bits * i & low_bits(bits);
    if (in.op == Op::PACK) d[l] = whole;
  });
}

// The operation of an atomic or of a reduction.
inline u64 combine(int mode, int type, u64 old, u64 given) {
  if (is_pair(type)) {
    int half = element_of(type);
    return combine(mode, half, old, given) | combine(mode, half, old >> 16, given >> 16) << 16;
  }
  if (is_float(type) && mode != Mode::EXCH) {
    double a = to_double(type, old), b = to_double(type, given);
    return from_double(type, mode == Mode::ADD   ? a + b
                             : mode == Mode::MIN ? fmin(a, b)
                                                 : fmax(a, b));
  }
  const Extend x(type);
  bool less = x.sign ? i64(x(old)) < i64(x(given)) : x(old) < x(given);
  switch (mode) {
    case Mode::ADD: return old + given;
    case Mode::MIN: return less ? old : given;
    case Mode::MAX: return less ? given : old;
    case Mode::AND: return old & given;
    case Mode::OR: return old | given;
    case Mode::XOR: return old ^ given;
    default: return given;
  }
}

inline void reduce(Machine& m) {
  u64 total = m.reg(1)[0];
  for (int l = 1; l < 32; l++) total = combine(m.in->mode, m.in->type, total, m.reg(1)[l]);
  std::fill_n(m.reg(0), 32, total);
}

inline void shuffle(Machine& m) {
  const int first = m.in->outputs, mode = m.in->mode;
  u64 values[32];
  std::copy_n(m.reg(first), 32, values);
  for (int l = 0; l < 32; l++) {
    int b = m.reg(first + 1)[l] & 31, c = m.reg(first + 2)[l], segment = c >> 8 & 31;
    int limit = (l & segment) | (c & 31 & ~segment);
    int from = mode == Mode::UP     ? l - b
               : mode == Mode::DOWN ? l + b
               : mode == Mode::BFLY ? l ^ b
                                    : (l & segment) | (b & ~segment);
    bool valid = mode == Mode::UP ? from >= limit : from <= limit;
    m.reg(0)[l] = values[valid ? from : l];
    if (first > 1) m.reg(1)[l] = valid;
  }
}
