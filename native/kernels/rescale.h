// Multiplication of an int32 by multiplier * 2^(-31 - shift), in every rounding mode.
#pragma once

#include "kernels/float64_ratio.h"

namespace jq::JQ_ISA {

constexpr int32_t kMinShift = -30, kMaxShift = 31;

template <Rounding kRounding>
constexpr bool kIsFixedPoint = kRounding >= Rounding::kDouble;

JQ_INLINE F32 power_of_two(I32 exponent) { return bit_cast<F32>((127 + exponent) << 23); }

struct Multiplier {
  I32 value, shift;

  JQ_INLINE F32 real() const { return to_float(value) * power_of_two(-31 - shift); }
};

// quantize_multiplier of a * b / denominator, formed in float64. Anything but a positive ratio
// gives zero.
JQ_INLINE Multiplier ratio_as_multiplier(F32 a, F32 b, F32 denominator) {
  float first[kLanes], second[kLanes], below[kLanes];
  int32_t fractions[kLanes], exponents[kLanes];
  store_as(first, a);
  store_as(second, b);
  store_as(below, denominator);
  JQ_ROLLED
  for (int i = 0; i < kLanes; ++i) {
    const double ratio = double{first[i]} * double{second[i]} / double{below[i]};
    // Rounding the bit pattern to 31 significant bits carries into the exponent by itself.
    const uint64_t bits = bit_cast<uint64_t>(ratio > 0 ? ratio : 0) + (1 << 21);
    fractions[i] = static_cast<int32_t>(bits >> 22 & 0x3fffffff);
    exponents[i] = static_cast<int32_t>(bits >> 52);
  }
  const I32 shift = 1022 - load(exponents), zero = splat(0);
  const I32 value = shift < kMinShift ? splat(INT32_MAX) : load(fractions) | 1 << 30;
  return {shift > kMaxShift ? zero : value,
          shift > kMaxShift ? zero : max(shift, splat(kMinShift))};
}

// a * b / denominator, as an OutputStage takes it.
template <Rounding kRounding>
JQ_INLINE auto product_ratio(F32 a, F32 b, F32 denominator) {
  if constexpr (kRounding == Rounding::kFloat64) {
    return Float64Ratio::make(a, b, denominator);
  } else if constexpr (kIsFixedPoint<kRounding>) {
    return ratio_as_multiplier(a, b, denominator);
  } else {
    const F32 ratio = a * b / denominator;
    return ratio < 0x1p30f ? ratio : splat(0x1p30f);  // a zero sum times infinity would be NaN
  }
}

struct Bounds {
  I32 zero_point, low, high;
};

// The codes of an activation's real bounds.
template <Rounding kRounding>
JQ_INLINE Bounds activation_bounds(F32 low, F32 high, F32 scale, F32 zero_point, CodeRange range) {
  constexpr Rounding kFloatRounding = kIsFixedPoint<kRounding> ? Rounding::kHalfAway : kRounding;
  const auto quantize = Quantizer<kFloatRounding>::make(scale, zero_point, range);
  return {quantize.zero_point, clamp(quantize(low, {range, true}), range),
          clamp(quantize(high, {range, true}), range)};
}

// The fixed-point modes for any int32 and any shift.
template <Rounding kRounding>
struct GeneralRescaler {
  static constexpr bool kSingle = kRounding == Rounding::kSingle;

  I32 multiplier;
  I32 plain_shift;  // all of the right shift but its last bit, which rounds

  static JQ_INLINE GeneralRescaler make(Multiplier m) {
    if constexpr (kSingle) {
      // `single` has no intermediate that saturates. Moving the left shift into the multiplier's
      // spare bits ensures that ours saturates only where the result does too.
      const I32 spare_bits = 127 + 30 - (bit_cast<I32>(to_float(m.value)) >> 23);
      const I32 moved = max(min(spare_bits, 1 - m.shift), splat(0));
      m = {m.value << moved, m.shift + moved};
    }
    return {m.value, m.shift - 1};
  }

  JQ_INLINE I32 operator()(I32 a) const {
    const I32 zero = splat(0);
    a = saturating_shift_left(a, max(kSingle ? -plain_shift : ~plain_shift, zero));
    const I32 product = doubling_high_multiply<!kSingle>(a, multiplier);
    const I32 nudged = kRounding == Rounding::kDouble ? product + (product >> 31) : product;
    const I32 rounded = halve_rounding_up(nudged >> max(plain_shift, zero));
    if constexpr (kSingle) return rounded;
    return plain_shift < 0 ? product : rounded;
  }
};

// Adds a bias, rescales, adds the zero point, and clamps to the codes from `low` to `high`.
template <Rounding kRounding, bool = kIsFixedPoint<kRounding>>
struct OutputStage {
  I32 bias;
  // Usually one input gives each extreme code exactly. Clamping the input to those two replaces
  // both the saturating addition and the final clamp.
  I32 lowest_input, highest_input;
  SmallRescaler<kRounding> rescale_small;
  GeneralRescaler<kRounding> rescale;
  I32 low, high, zero_point;

  static JQ_INLINE OutputStage make(I32 bias, Multiplier m, I32 zero_point, I32 low, I32 high) {
    const I32 small_shift = clamp(m.shift, CodeRange{1, 27});
    const F32 inverse = 1.0f / max(m.real(), splat(0x1p-62f));
    const auto input_for = [&](I32 code) JQ_LAMBDA {
      const F32 input =
          clamp(to_float(code - zero_point) * inverse, splat(-0x1p28f), splat(0x1p28f));
      return round_toward_zero(input + (input < 0 ? splat(-0.5f) : splat(0.5f)));
    };
    const I32 lowest = input_for(low), highest = input_for(high);
    const I32 small_bias = clamp(bias, CodeRange{-(1 << 30), 1 << 30});
    const I32 reach = (1 << 27) >> small_shift, small_zero_point = clamp(zero_point, -reach, reach);
    const auto small = SmallRescaler<kRounding>::make(m.value, small_shift, small_zero_point);
    const I32 misfit = (m.shift ^ small_shift) | (bias ^ small_bias) |
                       (zero_point ^ small_zero_point) | (small(lowest) ^ low) |
                       (small(highest) ^ high) | (high - low) >> 31;
    return {bias,
            misfit != 0 ? splat(INT32_MAX) : lowest - small_bias,
            highest - small_bias,
            small,
            GeneralRescaler<kRounding>::make(m),
            low - zero_point,
            high - zero_point,
            zero_point};
  }
  JQ_INLINE I32 needs_general() const { return lowest_input == INT32_MAX; }
  JQ_INLINE I32 operator()(I32 a, Mode mode) const {
    if (!mode.general) return rescale_small(clamp(a, lowest_input, highest_input) + bias);
    return clamp(rescale(saturating_add(a, bias)), low, high) + zero_point;
  }
};

template <Rounding kRounding>
struct OutputStage<kRounding, false> {
  I32 bias;
  F32 factor, low, high;
  I32 zero_point;

  static JQ_INLINE OutputStage make(I32 bias, F32 factor, I32 zero_point, I32 low, I32 high) {
    return {bias, factor, to_float(low - zero_point), to_float(high - zero_point), zero_point};
  }
  static JQ_INLINE OutputStage make(I32 bias, Multiplier m, I32 zero_point, I32 low, I32 high) {
    return make(bias, m.real(), zero_point, low, high);
  }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE I32 operator()(I32 a, Mode) const {
    const F32 steps = to_float(saturating_add(a, bias)) * factor;
    return round<kRounding>(clamp(steps, low, high)) + zero_point;
  }
};

template <>
struct OutputStage<Rounding::kFloat64> {
  I32 bias;
  Float64Ratio ratio;
  I32 low, high, zero_point;

  static JQ_INLINE OutputStage make(I32 bias, Float64Ratio ratio, I32 zero_point, I32 low,
                                    I32 high) {
    return {bias, ratio, low - zero_point, high - zero_point, zero_point};
  }
  JQ_INLINE I32 needs_general() const { return splat(0); }
  JQ_INLINE I32 operator()(I32 a, Mode) const {
    return clamp(ratio(saturating_add(a, bias)), low, high) + zero_point;
  }
};

}  // namespace jq::JQ_ISA
