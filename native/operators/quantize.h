// Takes floats to codes.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kQuantizeSignature = {{"scale", kFloat}, {"zero_point", kFloat}};

inline ElementwisePlan prepare_quantize(const Kernels& kernels, Spec x, Tensors parameters,
                                        Spec result, CodeOptions options) {
  const auto* kernel = kernels.quantize(x.type, result.type, options.rounding);
  return {kernel, {x}, checked(parameters, kQuantizeSignature), result, options.range};
}

}  // namespace jq
