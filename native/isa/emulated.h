// Operations that NEON has as one or two instructions, built from simpler ones for the other sets.
// Included at the end of their vector.h.
#pragma once

namespace jq::JQ_ISA {

JQ_INLINE I32 saturating_add(I32 a, I32 b) {
  const I32 zero = splat(0);
  return min(max(a, INT32_MIN - min(b, zero)), INT32_MAX - max(b, zero)) + b;
}

JQ_INLINE I32 shift_left(I32 a, I32 count) {
  return bit_cast<I32>(bit_cast<U32>(a) << bit_cast<U32>(count));
}

JQ_INLINE I32 saturating_shift_left(I32 a, I32 count) {
  const I32 shifted = shift_left(a, count);
  return (shifted >> count) == a ? shifted : (a >> 31) ^ INT32_MAX;
}

JQ_INLINE I32 halve_rounding_up(I32 a) { return (a + 1) >> 1; }

JQ_INLINE I32 round_half_away(F32 x) {
  // The float just below one half: one half itself would carry 0.49999997 up to 1.
  const I32 nudge = (bit_cast<I32>(x) & INT32_MIN) | bit_cast<int32_t>(0x1.fffffep-2f);
  return round_toward_zero(x + bit_cast<F32>(nudge));
}

// a * multiplier * 2^(-31 - shift) in a fixed-point mode, plus a zero point, where nothing can
// overflow: |a| < 2^29, shift >= 1, and |zero_point| * 2^shift <= 2^27.
//
// With one more bit of the product in hand, both roundings and the zero point are one addition.
template <Rounding kRounding>
struct SmallRescaler {
  I32 multiplier, offset, shift;

  static JQ_INLINE SmallRescaler make(I32 multiplier, I32 shift, I32 zero_point) {
    const int32_t first_rounding = kRounding != Rounding::kSingle;
    return {multiplier, shift_left(2 * zero_point + 1, shift) + first_rounding, shift + 1};
  }
  JQ_INLINE I32 operator()(I32 a) const {
    const I32 sum = high_multiply(a * 4, multiplier) + offset;
    if constexpr (kRounding == Rounding::kDouble) return shift_right(a < 0 ? sum - 2 : sum, shift);
    return shift_right(sum, shift);
  }
};

}  // namespace jq::JQ_ISA
