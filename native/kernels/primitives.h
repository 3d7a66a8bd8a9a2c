// The operations of the primitives, beside those in affine.h. The CPU and CUDA share them.
#pragma once

#include "kernels/rescale.h"

namespace jq::JQ_ISA {

template <Rounding kRounding, bool = kIsFixedPoint<kRounding>>
struct Requantizer {
  OutputStage<kRounding> stage;

  static JQ_INLINE Requantizer prepare(Parameters given, CodeRange range) {
    enum { kInputScale, kInputZeroPoint, kScale, kZeroPoint };
    return {OutputStage<kRounding>::make(
        -bounded_zero_point(given.integer(kInputZeroPoint)),
        ratio_as_multiplier(given.real(kInputScale), splat(1.0f), given.real(kScale)),
        nearest_code(given.real(kZeroPoint), range), splat(range.min), splat(range.max))};
  }
  JQ_INLINE I32 needs_general() const { return stage.needs_general(); }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const { return stage(code, mode); }
};

template <Rounding kRounding>
struct Requantizer<kRounding, false> {
  Dequantizer dequantize;
  Quantizer<kRounding> quantize;

  static JQ_INLINE Requantizer prepare(Parameters given, CodeRange range) {
    enum { kInputScale, kInputZeroPoint, kScale, kZeroPoint };
    return {Dequantizer::make(given.real(kInputScale), given.integer(kInputZeroPoint)),
            Quantizer<kRounding>::make(given.real(kScale), given.real(kZeroPoint), range)};
  }
  JQ_INLINE I32 needs_general() const { return quantize.needs_general(); }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const {
    return quantize(dequantize(code, mode), mode);
  }
};

template <Rounding kRounding>
struct GivenStage {
  OutputStage<kRounding> stage;

  static JQ_INLINE GivenStage prepare(Parameters given, CodeRange range) {
    enum { kBias, kMultiplier, kShift, kZeroPoint, kMin, kMax };
    const Multiplier multiplier = {max(given.integer(kMultiplier), splat(0)),
                                   clamp(given.integer(kShift), CodeRange{kMinShift, kMaxShift})};
    return {OutputStage<kRounding>::make(
        given.integer(kBias), multiplier, clamp(given.integer(kZeroPoint), range),
        clamp(given.integer(kMin), range), clamp(given.integer(kMax), range))};
  }
  JQ_INLINE I32 needs_general() const { return stage.needs_general(); }
  JQ_INLINE I32 operator()(I32 accumulator, Mode mode) const { return stage(accumulator, mode); }
};

template <Rounding kRounding>
struct FakeQuantizer {
  Quantizer<kRounding> quantizer;

  static JQ_INLINE FakeQuantizer prepare(Parameters given, CodeRange range) {
    return {Quantizer<kRounding>::prepare(given, range)};
  }
  JQ_INLINE I32 needs_general() const { return quantizer.needs_general(); }
  JQ_INLINE F32 operator()(F32 x, Mode mode) const {
    const F32 real = to_float(round<kRounding>(quantizer.steps(x, mode))) * quantizer.divisor.scale;
    return x == x ? real : x;
  }
};

// docs/numerics.md defines this, under "Choosing parameters".
JQ_INLINE void span(F32& above_then_scale, F32& below_then_zero_point, CodeRange range,
                    bool symmetric) {
  const F32 above = above_then_scale, below = below_then_zero_point, zero = splat(0.0f);
  const F32 qmin = to_float(splat(range.min)), qmax = to_float(splat(range.max));
  const F32 steps = symmetric ? qmax : qmax - qmin;
  const F32 width = !symmetric ? above + below : range.min < 0 ? max(above, below) : above;
  F32 scale = width <= __FLT_MAX__ ? width / steps : (above * 0.5f + below * 0.5f) / (steps * 0.5f);
  scale = width < __FLT_MIN__ ? splat(1.0f) : clamp(scale, splat(0x1p-125f), splat(0x1p126f));
  const F32 zero_point = symmetric ? zero : to_float(nearest_code(qmin + below / scale, range));
  above_then_scale = min(scale, 0x1.fffffcp127f / max(qmax - zero_point, zero_point - qmin));
  below_then_zero_point = zero_point;
}

}  // namespace jq::JQ_ISA
