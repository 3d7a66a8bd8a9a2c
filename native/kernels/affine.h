// The map between real numbers and codes, in both directions.
#pragma once

#include "kernels/operation.h"

namespace jq::JQ_ISA {

template <class Vector>
JQ_INLINE Vector clamp(Vector x, Vector low, Vector high) {
  return min(max(x, low), high);
}

JQ_INLINE I32 clamp(I32 a, CodeRange range) { return clamp(a, splat(range.min), splat(range.max)); }

JQ_INLINE I32 wrapping_add(I32 a, I32 b) {
  return bit_cast<I32>(bit_cast<U32>(a) + bit_cast<U32>(b));
}

template <Rounding kRounding>
JQ_INLINE I32 round(F32 x) {
  if constexpr (kRounding == Rounding::kHalfEven) return round_half_even(x);
  if constexpr (kRounding == Rounding::kHalfAway) return round_half_away(x);
  return round_toward_zero(x);
}

// Target parameters hold the zero point as a float, so that it can be learned.
JQ_INLINE I32 nearest_code(F32 x, CodeRange range) {
  const F32 number = x == x ? x : splat(0.0f);
  return round_half_even(clamp(number, to_float(splat(range.min)), to_float(splat(range.max))));
}

// Keeps differences of codes from overflowing, whatever was passed as a zero point.
JQ_INLINE I32 bounded_zero_point(I32 zero_point) {
  return clamp(zero_point, CodeRange{INT16_MIN, UINT16_MAX});
}

struct Dequantizer {
  F32 scale;
  I32 zero_point;

  static JQ_INLINE Dequantizer make(F32 scale, I32 zero_point) {
    return {scale, bounded_zero_point(zero_point)};
  }
  static JQ_INLINE Dequantizer prepare(Parameters given, CodeRange) {
    return make(given.real(0), given.integer(1));
  }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE F32 operator()(I32 code, Mode) const { return to_float(code - zero_point) * scale; }
};

// The correctly rounded x / scale, without a divide instruction: a product with the reciprocal,
// then one correction by the exact remainder. docs/numerics.md gives the argument.
struct Divisor {
  F32 scale, reciprocal;

  static JQ_INLINE Divisor make(F32 scale) { return {scale, 1.0f / scale}; }

  // Outside these bounds the remainder could underflow, or a clamped x overflow.
  JQ_INLINE I32 needs_general() const {
    const I32 bits = bit_cast<I32>(scale);
    return bits ^
           clamp(bits, splat(bit_cast<int32_t>(0x1p-64f)), splat(bit_cast<int32_t>(0x1p64f)));
  }

  // Needs |x / scale| < 2^20.
  JQ_INLINE F32 divide(F32 x) const {
    if constexpr (!kHasFma) return x / scale;
    const F32 estimate = x * reciprocal;
    return multiply_add(multiply_subtract(estimate, scale, x), reciprocal, estimate);
  }
};

template <Rounding kRounding>
struct Quantizer {
  Divisor divisor;
  F32 low, high;  // reals that round to the extreme codes
  I32 zero_point;

  static JQ_INLINE Quantizer make(F32 scale, F32 real_zero_point, CodeRange range) {
    const I32 zero_point = nearest_code(real_zero_point, range);
    // A quarter step beyond the extreme code rounds to it in every mode, despite rounding errors.
    return {Divisor::make(scale), (to_float(range.min - zero_point) - 0.25f) * scale,
            (to_float(range.max - zero_point) + 0.25f) * scale, zero_point};
  }
  static JQ_INLINE Quantizer prepare(Parameters given, CodeRange range) {
    return make(given.real(0), given.real(1), range);
  }
  JQ_INLINE I32 needs_general() const { return divisor.needs_general(); }

  // x / scale, limited to what rounds into the range.
  JQ_INLINE F32 steps(F32 x, Mode mode) const {
    if (!mode.general) return divisor.divide(clamp_or_zero(x, low, high));
    return clamp_or_zero(x / divisor.scale, to_float(mode.range.min - zero_point),
                         to_float(mode.range.max - zero_point));
  }

  // Only the low 16 bits of the result count, since NaN can set others.
  JQ_INLINE I32 operator()(F32 x, Mode mode) const {
    return wrapping_add(round<kRounding>(steps(x, mode)), zero_point);
  }
};

}  // namespace jq::JQ_ISA
