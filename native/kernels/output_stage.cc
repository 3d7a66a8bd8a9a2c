#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

enum { kBias, kMultiplier, kShift, kZeroPoint, kMin, kMax };

template <Rounding kRounding>
struct GivenStage {
  OutputStage<kRounding> stage;

  static JQ_INLINE GivenStage prepare(Parameters given, CodeRange range) {
    const Multiplier multiplier = {max(given.integer(kMultiplier), splat(0)),
                                   clamp(given.integer(kShift), CodeRange{kMinShift, kMaxShift})};
    return {OutputStage<kRounding>::make(
        given.integer(kBias), multiplier, clamp(given.integer(kZeroPoint), range),
        clamp(given.integer(kMin), range), clamp(given.integer(kMax), range))};
  }
  JQ_INLINE I32 unusual() const { return stage.unusual(); }
  JQ_INLINE I32 operator()(I32 accumulator, Mode mode) const { return stage(accumulator, mode); }
};

}  // namespace

const ElementwiseKernel* select_output_stage(Type output, Rounding rounding) {
  return with_output_code(output, [=](auto out) {
    return with_rounding(rounding, [](auto mode) {
      return &kElementwise<GivenStage<decltype(mode)::value>, int32_t, decltype(out)>;
    });
  });
}

}  // namespace jq::JQ_ISA
