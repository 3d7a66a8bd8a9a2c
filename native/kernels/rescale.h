// Multiplication of an int32 by multiplier * 2^(-31 - shift), in every rounding mode.
#pragma once

#include "kernels/affine.h"

namespace jq::JQ_ISA {

constexpr int32_t kMinShift = -30, kMaxShift = 31;

template <Rounding kRounding>
constexpr bool kIsFixedPoint = kRounding >= Rounding::kDouble;

struct Multiplier {
  I32 value, shift;
};

// quantize_multiplier of a ratio formed in float64. Anything but a positive ratio gives zero.
JQ_INLINE Multiplier ratio_as_multiplier(F32 numerator, F32 denominator) {
  float above[kLanes], below[kLanes];
  int32_t values[kLanes], shifts[kLanes];
  store_as(above, numerator);
  store_as(below, denominator);
  for (int i = 0; i < kLanes; ++i) {
    const double ratio = double{above[i]} / double{below[i]};
    // Rounding the bit pattern to 31 significant bits carries into the exponent by itself.
    const uint64_t bits = (bit_cast<uint64_t>(ratio) + (1 << 21)) >> 22;
    const int32_t shift = 1022 - static_cast<int32_t>(bits >> 30);
    const int32_t value = static_cast<int32_t>(bits & 0x3fffffff) | 1 << 30;
    const bool vanishes = !(ratio > 0) || shift > kMaxShift;
    values[i] = vanishes ? 0 : shift < kMinShift ? INT32_MAX : value;
    shifts[i] = vanishes ? 0 : shift < kMinShift ? kMinShift : shift;
  }
  return {load(values), load(shifts)};
}

template <Rounding kRounding>
struct FixedPointRescaler {
  static constexpr bool kSingle = kRounding == Rounding::kSingle;

  I32 multiplier;
  I32 plain_shift;  // all of the right shift but its last bit, which rounds

  static JQ_INLINE FixedPointRescaler make(Multiplier m) {
    if constexpr (kSingle) {
      // `single` has no intermediate that saturates. Moving the left shift into the multiplier's
      // spare bits ensures that ours saturates only where the result does too.
      const I32 spare_bits = 127 + 30 - (bit_cast<I32>(to_float(m.value)) >> 23);
      const I32 moved = max(min(spare_bits, 1 - m.shift), splat(0));
      m = {m.value << moved, m.shift + moved};
    }
    return {m.value, m.shift - 1};
  }
  JQ_INLINE I32 unusual() const { return plain_shift >> 31; }

  JQ_INLINE I32 operator()(I32 a, bool unusual) const {
    const I32 zero = splat(0);
    if (unusual) a = saturating_shift_left(a, max(kSingle ? -plain_shift : ~plain_shift, zero));
    const I32 product = doubling_high_multiply<!kSingle>(a, multiplier);
    const I32 nudged = kRounding == Rounding::kDouble ? product + (product >> 31) : product;
    const I32 rounded =
        halve_rounding_up(nudged >> (unusual ? max(plain_shift, zero) : plain_shift));
    if (unusual && !kSingle) return plain_shift < 0 ? product : rounded;
    return rounded;
  }
};

// Rescales, adds the zero point and clamps.
template <Rounding kRounding, bool = kIsFixedPoint<kRounding>>
struct Rescaler {
  FixedPointRescaler<kRounding> rescale;
  I32 low, high, zero_point;  // the bounds apply before the zero point, which then cannot overflow

  static JQ_INLINE Rescaler make(Multiplier m, I32 zero_point, I32 low, I32 high) {
    return {FixedPointRescaler<kRounding>::make(m), low - zero_point, high - zero_point,
            zero_point};
  }
  JQ_INLINE I32 unusual() const { return rescale.unusual(); }
  JQ_INLINE I32 operator()(I32 a, Mode mode) const {
    return clamp(rescale(a, mode.unusual), low, high) + zero_point;
  }
};

template <Rounding kRounding>
struct Rescaler<kRounding, false> {
  F32 factor, low, high;
  I32 zero_point;

  static JQ_INLINE Rescaler make(Multiplier m, I32 zero_point, I32 low, I32 high) {
    const F32 power_of_two = bit_cast<F32>((127 - 31 - m.shift) << 23);
    return {to_float(m.value) * power_of_two, to_float(low - zero_point),
            to_float(high - zero_point), zero_point};
  }
  JQ_INLINE I32 unusual() const { return splat(0); }
  JQ_INLINE I32 operator()(I32 a, Mode) const {
    return round<kRounding>(clamp(to_float(a) * factor, low, high)) + zero_point;
  }
};

}  // namespace jq::JQ_ISA
