// Takes codes to codes with other parameters.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kRequantizeSignature = {
    {"input scale", kFloat}, {"input zero_point", kInt}, {"scale", kFloat}, {"zero_point", kFloat}};

inline ElementwisePlan prepare_requantize(const Kernels& kernels, Spec codes, Tensors parameters,
                                          Spec result, CodeOptions options) {
  const auto* kernel = kernels.requantize(codes.type, result.type, options.rounding);
  checked(parameters, kRequantizeSignature);
  return {kernel, {codes}, parameters, result, options.range, kernels.look_up};
}

}  // namespace jq
