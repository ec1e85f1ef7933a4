// Floating-point arithmetic, comparisons and conversions.
#pragma once
#include "integers.h"

inline double float_operand(const Instruction& in, int type, u64 bits) {
  double x = to_double(type, bits);
  return in.flags & Flag::FTZ && (type == Type::F32 || in.op != Op::CVT) ? flushed(type, x) : x;
}

// Between -1 and 1, and always the same for one value, as the hardware's errors are.
inline double noise(double x) {
  return i64(std::bit_cast<u64>(x) * 0x9e3779b97f4a7c15ull) * 0x1p-63;
}

// Some approximations are far coarser than their format. They get an error up to the PTX manual's
// bound, so that a kernel cannot pass on precision that no GPU promises. In half precision,
// rounding takes the other half of the bound.
inline double coarse(int op, int type, double argument, double exact) {
  if (!std::isfinite(exact) || exact == std::trunc(exact)) return exact;
  const double error = noise(argument), size = std::fabs(exact);
  const bool single = type == Type::F32, half = type == Type::F16;
  switch (op) {
    case Op::TANH:
      exact += error * (single ? 0x1p-11 * size : half ? 0x1p-12 : 0x1p-9);
      return std::clamp(exact, -1.0, 1.0);
    case Op::EX2: return exact + error * size * (single ? 0 : half ? 0x1p-11 : 0x1p-8);
    case Op::LG2: return exact + error * 0x1p-22 * std::max(size, 1.0);
    default:  // sin and cos: 2^-20.5 within one turn, and in proportion beyond it
      const double turns = std::max(std::fabs(argument) / (2 * M_PI), 1.0);
      return std::clamp(exact + error * M_SQRT1_2 * 0x1p-20 * turns, -1.0, 1.0);
  }
}

[[gnu::noinline]] inline u64 flagged_result(const Machine& m, int type, double x) {
  const Instruction& in = *m.in;
  if (in.flags & Flag::SAT) x = x > 0 ? std::min(x, 1.0) : 0;
  if (in.flags & Flag::RELU && x <= 0) x = 0;
  u64 bits = from_double(type, x, in.rounding);
  double rounded = to_double(type, bits);
  if (in.flags & Flag::FINITE && std::isinf(rounded))
    return from_double(type, std::copysign(0x1p200, x), Rounding::RZ);
  if (in.flags & Flag::APPROX && type == Type::F32 && rounded != x && std::isnormal(float(x))) {
    bits += std::llround(noise(x) * m.settings.approximation_ulps);
  }
  bool flush = in.flags & Flag::FTZ && (type == Type::F32 || in.op != Op::CVT);
  return flush && flushed(type, rounded) == 0 ? from_double(type, std::copysign(0.0, x)) : bits;
}

inline u64 float_result(const Machine& m, int type, double x) {
  return m.in->flags ? flagged_result(m, type, x) : from_double(type, x, m.in->rounding);
}

inline double extreme(const Instruction& in, double a, double b) {
  if (a != a || b != b) return in.flags & Flag::KEEP_NAN ? NAN : a != a ? b : a;
  bool less = a < b || (a == b && std::signbit(a));
  return less == (in.op == Op::MIN) ? a : b;
}

// Most float instructions are of these few kinds, for which the host's own fp32 is the GPU's.
inline bool plain_arithmetic(Machine& m) {
  const Instruction& in = *m.in;
  if (element_of(in.type) != Type::F32 || in.source || in.flags || in.rounding != Rounding::RN ||
      in.operands < 3)
    return false;
  u64 *d = m.reg(0), *p = m.reg(1), *q = m.reg(2), *r = m.reg(in.operands - 1);
  auto each = [&](auto f) {
    auto value = [](u64 bits) { return std::bit_cast<float>(u32(bits)); };
    auto one = [&](int l, int shift) -> u64 {
      const float x = f(value(p[l] >> shift), value(q[l] >> shift), value(r[l] >> shift));
      return x == x ? std::bit_cast<u32>(x) : 0x7fffffff;
    };
    if (is_pair(in.type))
      m.lanes([&](int l) { d[l] = one(l, 32) << 32 | one(l, 0); });
    else
      m.lanes([&](int l) { d[l] = one(l, 0); });
    return true;
  };
  switch (in.op) {
    case Op::ADD: return each([](float a, float b, float) { return a + b; });
    case Op::SUB: return each([](float a, float b, float) { return a - b; });
    case Op::MUL: return each([](float a, float b, float) { return a * b; });
    case Op::FMA: return each([](float a, float b, float c) { return std::fma(a, b, c); });
    default: return false;
  }
}

inline void float_arithmetic(Machine& m) {
  if (plain_arithmetic(m)) return;
  const Instruction& in = *m.in;
  auto source = [&](int i) { return m.reg(std::min<int>(i, in.operands - 1)); };
  u64 *d = m.reg(0), *p = source(1), *q = source(2), *r = source(3);
  const int type = element_of(in.type), halves = 1 + is_pair(in.type), bits = bits_of(type);
  // In mixed precision, each source but the last is narrower than the result.
  const int first = in.source ? in.source : type, second = in.operands > 3 ? first : type;
  auto each = [&](auto f) {
    m.lanes([&](int l) {
      u64 result = 0;
      for (int h = 0; h < halves; h++) {
        auto value = [&](u64* from, int as) { return float_operand(in, as, from[l] >> bits * h); };
        const double x = f(value(p, first), value(q, second), value(r, type));
        result |= float_result(m, type, x) << bits * h;
      }
      d[l] = result;
    });
  };
  auto sum = [&](double a, double b) { return type == Type::F64 ? a + b : sum_to_odd(a, b); };
#define EACH(OP, VALUE) \
  case Op::OP: return each([&](double a, double b, double c) { return VALUE; })
  switch (in.op) {
    EACH(ADD, sum(a, b));
    EACH(SUB, sum(a, -b));
    EACH(MUL, a * b);
    EACH(FMA, type == Type::F64 ? std::fma(a, b, c) : sum_to_odd(a * b, c));
    EACH(DIV, a / b);
    EACH(ABS, std::fabs(a));
    EACH(NEG, -a);
    EACH(MIN, extreme(in, extreme(in, a, b), c));  // with two sources, c is b
    EACH(MAX, extreme(in, extreme(in, a, b), c));
    EACH(COPYSIGN, std::copysign(b, a));
    EACH(RCP, 1 / a);
    EACH(SQRT, std::sqrt(a));
    EACH(RSQRT, 1 / std::sqrt(a));
    EACH(EX2, coarse(in.op, type, a, std::exp2(a)));
    EACH(LG2, coarse(in.op, type, a, std::log2(a)));
    EACH(SIN, coarse(in.op, type, a, std::sin(a)));
    EACH(COS, coarse(in.op, type, a, std::cos(a)));
    EACH(TANH, coarse(in.op, type, a, std::tanh(a)));
  }
#undef EACH
  m.stop(Kind::UNSUPPORTED, "no such float operation");
}

template <class T>
bool holds(int comparison, T a, T b) {
  switch (comparison) {
    case Mode::EQ: return a == b;
    case Mode::NE: return a < b || a > b;
    case Mode::LT: return a < b;
    case Mode::LE: return a <= b;
    case Mode::GT: return a > b;
    case Mode::GE: return a >= b;
    case Mode::EQU: return !(a < b || a > b);
    case Mode::NEU: return a != b;
    case Mode::LTU: return !(a >= b);
    case Mode::LEU: return !(a > b);
    case Mode::GTU: return !(a <= b);
    case Mode::GEU: return !(a < b);
    case Mode::NUM: return a == a && b == b;
    default: return a != a || b != b;
  }
}

// Of a pair, it compares the low halves.
inline bool compare(const Instruction& in, int type, u64 p, u64 q) {
  if (is_float(type)) {
    const int element = element_of(type);
    return holds(in.mode, float_operand(in, element, p), float_operand(in, element, q));
  }
  const Extend x(type);
  return x.sign ? holds<i64>(in.mode, x(p), x(q)) : holds<u64>(in.mode, x(p), x(q));
}

inline void compare_to_predicate(Machine& m) {
  const Instruction& in = *m.in;
  u64 *d = m.reg(0), *a = m.reg(in.outputs), *b = m.reg(in.outputs + 1);
  m.lanes([&](int l) {
    const bool first = d[l] = compare(in, in.type, a[l], b[l]);
    if (in.outputs > 1)
      m.reg(1)[l] = is_pair(in.type) ? compare(in, in.type, a[l] >> 16, b[l] >> 16) : !first;
  });
}

// True is 1.0 in a float and all ones in an integer. A pair gets an answer for each half.
inline void compare_to_value(Machine& m) {
  const Instruction& in = *m.in;
  const int halves = 1 + is_pair(in.source);
  const u64 yes = is_float(in.type) ? from_double(element_of(in.type), 1)
                                    : low_bits(bits_of(in.type) / halves);
  u64 *d = m.reg(0), *a = m.reg(1), *b = m.reg(2);
  m.lanes([&](int l) {
    u64 result = 0;
    for (int h = 0; h < halves; h++)
      if (compare(in, in.source, a[l] >> 16 * h, b[l] >> 16 * h)) result |= yes << 16 * h;
    d[l] = result;
  });
}

inline void convert(Machine& m) {
  const Instruction& in = *m.in;
  const Extend from(in.source), to(in.type);
  const int type = element_of(in.type);
  auto one = [&](u64 bits) -> u64 {
    if (!is_float(in.source)) {
      if (!is_float(type)) return to(from(bits));
      u64 whole = from(bits), low = whole & 0xffffffff;  // each half is exact in a double
      double high = from.sign ? double(i64(whole - low)) : double(whole - low);
      return float_result(m, type, type == Type::F64 ? high + low : sum_to_odd(high, low));
    }
    double x = float_operand(in, in.source, bits);
    if (in.flags & Flag::INTEGRAL) x = to_integral(x, in.rounding);
    if (is_float(type)) return float_result(m, type, x);
    double end = power_of_two(bits_of(type) - to.sign);
    if (x != x) return 0;
    if (x >= end) return low_bits(bits_of(type) - to.sign);
    return to.sign ? u64(i64(std::max(x, -end))) : u64(std::max(x, 0.0));
  };
  u64 *d = m.reg(0), *a = m.reg(1), *b = m.reg(in.operands - 1);
  m.lanes([&](int l) { d[l] = is_pair(in.type) ? one(a[l]) << 16 | one(b[l]) : one(a[l]); });
}
