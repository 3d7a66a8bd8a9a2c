// Takes codes to floats.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kDequantizeSignature = {{"scale", kFloat}, {"zero_point", kInt}};

inline ElementwisePlan prepare_dequantize(const Kernels& kernels, Spec codes, Tensors parameters,
                                          Spec result, CodeOptions) {
  const auto* kernel = kernels.dequantize(codes.type, result.type);
  return {kernel, {codes}, checked(parameters, kDequantizeSignature), result, {}};
}

}  // namespace jq
