#include "kernels/primitives.h"
#include "kernels/reduction.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

template <Rounding kRounding>
struct FakeQuantizerGradient {
  static constexpr int kInputs = 2;
  static constexpr bool kHasOutput = true;
  static constexpr Combine kCombine = Combine::kSum;

  Divisor divisor;
  F32 lowest, highest;  // the extreme codes, less the zero point
  F32 low, high;        // reals that round to one code beyond those

  static JQ_INLINE FakeQuantizerGradient prepare(Parameters given, CodeRange range) {
    const F32 scale = given.real(0);
    const I32 zero_point = nearest_code(given.real(1), range);
    const F32 lowest = to_float(range.min - zero_point), highest = to_float(range.max - zero_point);
    return {Divisor::make(scale), lowest, highest, (lowest - 1.25f) * scale,
            (highest + 1.25f) * scale};
  }
  JQ_INLINE I32 needs_general() const { return divisor.needs_general(); }

  JQ_INLINE F32 operator()(const F32* inputs, Mode mode, Totals& sums) const {
    const F32 zero = splat(0.0f);
    const auto is_number = inputs[0] == inputs[0];
    const F32 x = is_number ? inputs[0] : zero, cotangent = is_number ? inputs[1] : zero;
    const F32 steps = mode.general ? clamp_or_zero(x / divisor.scale, lowest - 1, highest + 1)
                                   : divisor.divide(clamp(x, low, high));
    const F32 rounded = to_float(round<kRounding>(steps)), kept = clamp(rounded, lowest, highest);
    const auto inside = rounded == kept;
    sums.first += cotangent * (inside ? kept - steps : kept);
    sums.second = inside ? sums.second : sums.second - cotangent * divisor.scale;
    return inside ? cotangent : zero;
  }
};

}  // namespace

const ElementwiseKernel* select_fake_quantize(Type type, Rounding rounding) {
  return with_float(type, [=](auto real) {
    return with_float_rounding(rounding, [](auto mode) {
      return &kElementwise<FakeQuantizer<decltype(mode)::value>, decltype(real), decltype(real)>;
    });
  });
}

const ElementwiseKernel* select_fake_quantize_gradient(Type type, Rounding rounding) {
  return with_float(type, [=](auto real) {
    return with_float_rounding(rounding, [](auto mode) {
      return &kReduction<FakeQuantizerGradient<decltype(mode)::value>, decltype(real)>;
    });
  });
}

}  // namespace jq::JQ_ISA
