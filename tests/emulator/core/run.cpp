// Control flow, and the entry point.
#include "floats.h"
#include "memory.h"
#include "movement.h"
#include "products.h"

namespace {

void execute(Machine& m) {
  Warp& warp = *m.warp;
  switch (m.in->op) {
    case Op::MOV:
    case Op::PACK:
    case Op::UNPACK:
    case Op::SELP: return move(m);
    case Op::SET: return compare_to_value(m);
    case Op::SETP: return compare_to_predicate(m);
    case Op::CVT: return convert(m);
    case Op::LD: return load(m);
    case Op::ST: return store(m);
    case Op::ATOM: return atomic(m);
    case Op::COPY: return start_copy(m);
    case Op::COPY_COMMIT: return warp.copies.commit();
    case Op::COPY_WAIT: return wait_for_copies(m);
    case Op::LDMATRIX:
    case Op::STMATRIX: return move_matrices(m);
    case Op::SHFL: return shuffle(m);
    case Op::REDUX: return reduce(m);
    case Op::MMA: return mma(m);
    case Op::WGMMA: return wgmma(m);
    case Op::WGMMA_COMMIT: return warp.products.commit();
    case Op::WGMMA_WAIT: return wait_for_products(m);
    case Op::PROXY_FENCE: warp.last_fence = m.fences++; return;
    case Op::FENCE:
    case Op::WARP_SYNC:
    case Op::BAR: return;
    case Op::TRAP: m.stop(Kind::TRAP, "trap");
    default: return is_float(m.in->type) ? float_arithmetic(m) : integer_arithmetic(m);
  }
}

void set_aside(Warp& warp, u32 lanes, u32 pc) {
  for (int l = 0; l < 32; l++)
    if (lanes >> l & 1) warp.lane_pc[l] = pc;
  warp.active &= ~lanes;
}

// Of lanes that have diverged, those furthest behind go first, so that they meet again.
void regroup(Machine& m, Warp& warp) {
  set_aside(warp, warp.active, warp.pc);
  const u32 ready = warp.live & ~warp.parked;
  if (!ready) m.stop(Kind::DIVERGENCE, "lanes wait at different warp-wide instructions");
  warp.pc = ~0u;
  for (int l = 0; l < 32; l++)
    if (ready >> l & 1) warp.pc = std::min(warp.pc, warp.lane_pc[l]);
  for (int l = 0; l < 32; l++)
    if (warp.live >> l & 1 && warp.lane_pc[l] == warp.pc) warp.active |= 1u << l;
  warp.parked &= ~warp.active;
}

u32 guarded_lanes(const Warp& warp, const Instruction& in) {
  if (in.guard < 0) return warp.active;
  u32 set = 0;
  for (int l = 0; l < 32; l++) set |= u32(warp.registers[32 * in.guard + l] & 1) << l;
  return warp.active & (in.flags & Flag::NEGATED_GUARD ? ~set : set);
}

// Returns the barrier that the warp has reached, or null once it has ended.
const Instruction* run_warp(Machine& m, Warp& warp) {
  m.warp = &warp;
  while (warp.live) {
    if (warp.active != warp.live) regroup(m, warp);
    const Instruction& in = *(m.in = m.code + warp.pc);
    m.mask = guarded_lanes(warp, in);
    if (in.op >= Op::SHFL && warp.active != warp.live) {
      warp.parked |= warp.active;
      continue;
    }
    if (++m.counters.warp_instructions > m.settings.most_instructions)
      m.stop(Kind::ENDLESS, "still running after %lu instructions", m.settings.most_instructions);
    warp.pc++;
    if (!m.mask) continue;
    if (in.op == Op::BRA) {
      if (m.mask == warp.active)
        warp.pc = in.n;
      else
        set_aside(warp, m.mask, in.n);
    } else if (in.op == Op::RET) {
      warp.live &= ~m.mask, warp.active &= ~m.mask;
    } else {
      if (in.op >= Op::SHFL && m.mask != ALL_LANES)
        m.stop(Kind::DIVERGENCE, "only lanes %#lx arrive", m.mask);
      if (!warp.products.open.empty() || !warp.products.committed.empty())
        check_registers_in_flight(m);
      if (in.op == Op::BAR) return &in;
      execute(m);
    }
  }
  return nullptr;
}

void start_block(Machine& m) {
  const Settings& s = m.settings;
  m.block_epoch = ++m.epoch, m.holds_lock = false;
  m.shared.assign(s.shared_bytes, 0xff);  // NaN in every format
  m.cells.reset(s.shared_bytes);
  for (Warp& warp : m.warps) {
    warp.live = warp.active = ALL_LANES, warp.parked = warp.pc = warp.last_fence = 0;
    warp.copies = warp.products = {};
    warp.result_of.assign(s.registers, 0), warp.operand_of.assign(s.registers, 0);
    for (int l = 0; l < 32; l++) {
      auto set = [&](int special, u64 value) { warp.registers[32 * special + l] = value; };
      set(Special::TID_X, 32 * warp.index + l), set(Special::LANEID, l),
          set(Special::NTID_X, s.threads);
      set(Special::CTAID_X, m.block % s.grid_x), set(Special::NCTAID_X, s.grid_x);
      set(Special::CTAID_Y, m.block / s.grid_x % s.grid_y), set(Special::NCTAID_Y, s.grid_y);
      set(Special::CTAID_Z, m.block / s.grid_x / s.grid_y), set(Special::NCTAID_Z, s.grid_z);
    }
  }
}

void run_block(Machine& m) {
  start_block(m);
  for (;; m.epoch++, m.counters.barriers++) {
    const Instruction* barrier = run_warp(m, m.warps[0]);
    for (size_t w = 1; w < m.warps.size(); w++)
      if (run_warp(m, m.warps[w]) != barrier)
        m.stop(Kind::DIVERGENCE, "warp 0 is at another barrier");
    if (!barrier) return;
  }
}

}  // namespace

// Returns the number of findings, of which it writes at most `room`.
extern "C" i64 launch(const Settings* settings, const Instruction* code, const int32_t* operands,
                      const u64* initial, const u8* parameters, const Span* spans, i64 span_count,
                      Counters* counters, Finding* findings, i64 room) {
  Machine m{*settings, code, operands, parameters};
  for (i64 i = 0; i < span_count; i++) m.allocations.push_back({spans[i]});
  m.warps.resize(settings->threads / 32);
  for (Warp& warp : m.warps) {
    warp.index = &warp - m.warps.data();
    warp.registers.reserve(32 * settings->registers);
    for (i64 r = 0; r < settings->registers; r++)
      warp.registers.insert(warp.registers.end(), 32, initial[r]);
  }
  try {
    for (; m.block < settings->grid_x * settings->grid_y * settings->grid_z; m.block++)
      run_block(m);
  } catch (Stop) {
  }
  *counters = m.counters;
  std::vector<Finding> all;
  for (auto& each : m.findings) all.push_back(each.second);
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.kind < b.kind; });
  std::copy_n(all.begin(), std::min<i64>(all.size(), room), findings);
  return all.size();
}
