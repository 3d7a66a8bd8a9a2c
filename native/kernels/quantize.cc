#include "kernels/affine.h"
#include "kernels/elementwise.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

const ElementwiseKernel* select_quantize(Type input, Type output, Rounding rounding) {
  return with_float(input, [=](auto in) {
    return with_output_code(output, [=](auto out) {
      return with_float_rounding(rounding, [](auto mode) {
        return &kElementwise<Quantizer<decltype(mode)::value>, decltype(in), decltype(out)>;
      });
    });
  });
}

}  // namespace jq::JQ_ISA
