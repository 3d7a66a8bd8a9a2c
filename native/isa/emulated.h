// Operations that NEON has as single instructions, built from simpler ones for the other sets.
// Included at the end of their vector.h.
#pragma once

namespace jq::JQ_ISA {

JQ_INLINE I32 saturating_add(I32 a, I32 b) {
  const I32 zero = splat(0);
  return min(max(a, INT32_MIN - min(b, zero)), INT32_MAX - max(b, zero)) + b;
}

JQ_INLINE I32 saturating_shift_left(I32 a, I32 count) {
  const I32 shifted = bit_cast<I32>(bit_cast<U32>(a) << bit_cast<U32>(count));
  return (shifted >> count) == a ? shifted : (a >> 31) ^ INT32_MAX;
}

JQ_INLINE I32 halve_rounding_up(I32 a) { return (a + 1) >> 1; }

JQ_INLINE I32 round_half_away(F32 x) {
  // The float just below one half: one half itself would carry 0.49999997 up to 1.
  const I32 nudge = (bit_cast<I32>(x) & INT32_MIN) | bit_cast<int32_t>(0x1.fffffep-2f);
  return round_toward_zero(x + bit_cast<F32>(nudge));
}

}  // namespace jq::JQ_ISA
