// Integer arithmetic and logic.
#pragma once
#include "machine.h"

inline u32 permute(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    u32 byte = bytes >> 8 * (selectors & 7) & 255;
    result |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

inline void integer_arithmetic(Machine& m) {
  const Instruction& in = *m.in;
  auto source = [&](int i) { return m.reg(std::min<int>(i, in.operands - 1)); };
  u64 *d = m.reg(0), *a = source(1), *b = source(2), *c = source(3), *e = source(4);
  const Extend x(in.type);
  const u64 bits = bits_of(in.type);
  auto less = [&](u64 p, u64 q) { return x.sign ? i64(x(p)) < i64(x(q)) : x(p) < x(q); };
  auto wide = [&](u64 p) { return x.sign ? __int128(i64(x(p))) : __int128(x(p)); };
  auto product = [&](int l) -> u64 {
    if (in.mode != Mode::HI) return x(a[l]) * x(b[l]);
    return (unsigned __int128)wide(a[l]) * wide(b[l]) >> bits;
  };
#define EACH(OP, VALUE) \
  case Op::OP: return m.lanes([&](int l) { d[l] = (VALUE); })
  switch (in.op) {
    EACH(ADD, a[l] + b[l]);
    EACH(SUB, a[l] - b[l]);
    EACH(MUL, product(l));
    EACH(MAD, product(l) + c[l]);
    EACH(DIV, x(b[l]) ? u64(wide(a[l]) / wide(b[l])) : ~0ull);
    EACH(REM, x(b[l]) ? u64(wide(a[l]) % wide(b[l])) : ~0ull);
    EACH(ABS, less(a[l], 0) ? -a[l] : a[l]);
    EACH(NEG, -a[l]);
    EACH(MIN, less(a[l], b[l]) ? a[l] : b[l]);
    EACH(MAX, less(a[l], b[l]) ? b[l] : a[l]);
    EACH(AND, a[l] & b[l]);
    EACH(OR, a[l] | b[l]);
    EACH(XOR, a[l] ^ b[l]);
    EACH(NOT, ~a[l]);
    EACH(SHL, u32(b[l]) < bits ? a[l] << u32(b[l]) : 0);
    EACH(SHR, u64(wide(a[l]) >> std::min(u32(b[l]), 64u)));
    EACH(PRMT, permute(b[l] << 32 | u32(a[l]), c[l]));
    EACH(POPC, std::popcount(x(a[l])));
    EACH(CLZ, std::countl_zero(x(a[l])) - x.unused);
#undef EACH
    case Op::SHF:
      return m.lanes([&](int l) {
        u64 both = b[l] << 32 | u32(a[l]);
        u32 by = in.flags & Flag::CLAMP ? std::min(u32(c[l]), 32u) : c[l] & 31;
        d[l] = in.mode == Mode::LEFT ? both << by >> 32 : both >> by;
      });
    case Op::BFE:
      return m.lanes([&](int l) {
        u64 length = c[l] & 255, field = wide(a[l]) >> std::min<u64>(b[l] & 255, 64);
        bool negative = x.sign && length && field >> std::min<u64>(length - 1, 63) & 1;
        d[l] = negative ? field | ~low_bits(length) : field & low_bits(length);
      });
    case Op::BFI:
      return m.lanes([&](int l) {
        u64 at = c[l] & 255, field = low_bits(e[l] & 255);
        d[l] = at >= bits ? b[l] : (b[l] & ~(field << at)) | (a[l] & field) << at;
      });
    case Op::LOP3:
      return m.lanes([&](int l) {
        u64 result = 0;
        for (int i = 0; i < 8; i++)
          if (e[l] >> i & 1)
            result |= (i & 4 ? a[l] : ~a[l]) & (i & 2 ? b[l] : ~b[l]) & (i & 1 ? c[l] : ~c[l]);
        d[l] = result;
      });
    case Op::BREV:
      return m.lanes([&](int l) {
        u64 result = 0;
        for (u64 i = 0; i < bits; i++) result = result << 1 | (a[l] >> i & 1);
        d[l] = result;
      });
  }
  m.stop(Kind::UNSUPPORTED, "no such integer operation");
}
