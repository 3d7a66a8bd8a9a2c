// The sum or difference of two codes in a fixed-point mode.
#pragma once

#include "kernels/binary_parameters.h"

namespace jq::JQ_ISA {

// Centres an input, shifts it left, and rescales it by at most one half.
template <Rounding kRounding, int kShift>
struct Addend {
  I32 zero_point, small_factor;
  SmallRescaler<kRounding> rescale_small;
  GeneralRescaler<kRounding> rescale;

  static JQ_INLINE Addend make(F32 scale, I32 zero_point, F32 greater_scale, CodeRange codes) {
    const Multiplier m = ratio_as_multiplier(scale, splat(0.5f), greater_scale);
    // One half has no right shift, but is exact, and so the same as twice the input times a
    // quarter.
    const I32 factor = m.shift == 0 ? splat(2 << kShift) : splat(1 << kShift);
    const I32 small_shift = clamp(m.shift, CodeRange{1, 27});
    return {clamp(zero_point, codes), m.shift > 27 ? splat(0) : factor,
            SmallRescaler<kRounding>::make(m.value, small_shift, splat(0)),
            GeneralRescaler<kRounding>::make(m)};
  }
  // Only bytes leave the room that the small rescaler needs.
  JQ_INLINE I32 operator()(I32 code, Mode mode) const {
    if (kShift == 20 && !mode.general) return rescale_small((code - zero_point) * small_factor);
    return rescale((code - zero_point) * (1 << kShift));
  }
  JQ_INLINE I32 needs_general() const { return small_factor == 0; }
};

template <Rounding kRounding, class Code, bool kSubtracts>
struct Sum {
  static constexpr int kShift = sizeof(Code) == 1 ? 20 : 15;
  Addend<kRounding, kShift> a, b;
  OutputStage<kRounding> stage;

  static JQ_INLINE Sum prepare(Parameters given, CodeRange range) {
    const F32 greater = max(given.real(kAScale), given.real(kBScale));
    const Bounds bounds = result_bounds<kRounding>(given, range);
    const Multiplier m =
        ratio_as_multiplier(greater, splat(2.0f / (1 << kShift)), result_scale(given));
    using Input = Addend<kRounding, kShift>;
    return {Input::make(given.real(kAScale), given.integer(kAZeroPoint), greater, kCodes<Code>),
            Input::make(given.real(kBScale), given.integer(kBZeroPoint), greater, kCodes<Code>),
            OutputStage<kRounding>::make(splat(0), m, bounds.zero_point, bounds.low, bounds.high)};
  }
  JQ_INLINE I32 needs_general() const {
    return a.needs_general() | b.needs_general() | stage.needs_general();
  }
  JQ_INLINE I32 operator()(I32 x, I32 y, Mode mode) const {
    const U32 first = bit_cast<U32>(a(x, mode)), second = bit_cast<U32>(b(y, mode));
    return stage(bit_cast<I32>(kSubtracts ? first - second : first + second), mode);
  }
};

}  // namespace jq::JQ_ISA
