#include "kernels/elementwise.h"
#include "kernels/primitives.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
const ElementwiseKernel* select_output_stage(Type output, Rounding rounding) {
  return with_output_code(output, [=](auto out) {
    return with_rounding(rounding, [](auto mode) {
      return &kElementwise<GivenStage<decltype(mode)::value>, int32_t, decltype(out)>;
    });
  });
}

}  // namespace jq::JQ_ISA
