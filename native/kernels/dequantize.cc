#include "kernels/affine.h"
#include "kernels/elementwise.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

const ElementwiseKernel* select_dequantize(Type input, Type output) {
  return with_input_code(input, [=](auto in) {
    return with_float(
        output, [](auto out) { return &kElementwise<Dequantizer, decltype(in), decltype(out)>; });
  });
}

}  // namespace jq::JQ_ISA
