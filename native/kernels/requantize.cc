#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

enum { kInputScale, kInputZeroPoint, kScale, kZeroPoint };

template <Rounding kRounding, bool = kIsFixedPoint<kRounding>>
struct Requantizer {
  OutputStage<kRounding> stage;

  static JQ_INLINE Requantizer prepare(Parameters given, CodeRange range) {
    return {OutputStage<kRounding>::make(
        -bounded_zero_point(given.integer(kInputZeroPoint)),
        ratio_as_multiplier(given.real(kInputScale), splat(1.0f), given.real(kScale)),
        nearest_code(given.real(kZeroPoint), range), splat(range.min), splat(range.max))};
  }
  JQ_INLINE I32 unusual() const { return stage.unusual(); }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const { return stage(code, mode); }
};

template <Rounding kRounding>
struct Requantizer<kRounding, false> {
  Dequantizer dequantize;
  Quantizer<kRounding> quantize;

  static JQ_INLINE Requantizer prepare(Parameters given, CodeRange range) {
    return {Dequantizer::make(given.real(kInputScale), given.integer(kInputZeroPoint)),
            Quantizer<kRounding>::make(given.real(kScale), given.real(kZeroPoint), range)};
  }
  JQ_INLINE I32 unusual() const { return quantize.unusual(); }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const {
    return quantize(dequantize(code, mode), mode);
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
