#include "kernels/elementwise.h"
#include "kernels/primitives.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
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
