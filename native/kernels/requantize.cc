#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

enum { kInputScale, kInputZeroPoint, kScale, kZeroPoint };

template <Rounding kRounding, bool = kIsFixedPoint<kRounding>>
struct Requantizer {
  I32 input_zero_point;
  Rescaler<kRounding> rescale;

  static JQ_INLINE Requantizer prepare(Parameters given, CodeRange range) {
    return {bounded_zero_point(given.integer(kInputZeroPoint)),
            Rescaler<kRounding>::make(
                ratio_as_multiplier(given.real(kInputScale), given.real(kScale)),
                nearest_code(given.real(kZeroPoint), range), splat(range.min), splat(range.max))};
  }
  JQ_INLINE I32 unusual() const { return rescale.unusual(); }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const {
    return rescale(code - input_zero_point, mode);
  }
};

template <Rounding kRounding>
struct Requantizer<kRounding, false> {
  Dequantizer dequantize;
  Quantizer<kRounding> quantize;

  static JQ_INLINE Requantizer prepare(Parameters given, CodeRange range) {
    return {Dequantizer::make(given.real(kInputScale), given.integer(kInputZeroPoint)),
            Quantizer<kRounding>::make(given.real(kScale), given.real(kZeroPoint), range)};
  }
  // A usual input scale is finite, so its products are never NaN.
  JQ_INLINE I32 unusual() const {
    return Divisor::make(dequantize.scale).unusual() | quantize.unusual();
  }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const {
    return quantize.template operator()<false>(dequantize(code, mode), mode);
  }
};

}  // namespace

const ElementwiseKernel* select_requantize(Type input, Type output, Rounding rounding) {
  return with_input_code(input, [=](auto in) {
    return with_output_code(output, [=](auto out) {
      return with_rounding(rounding, [](auto mode) {
        return &kElementwise<Requantizer<decltype(mode)::value>, decltype(in), decltype(out)>;
      });
    });
  });
}

}  // namespace jq::JQ_ISA
