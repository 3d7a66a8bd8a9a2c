// Takes int32 accumulators to codes, by a given multiplier and shift.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kOutputStageSignature = {{"bias", kInt},  {"multiplier", kInt},
                                                {"shift", kInt}, {"zero_point", kInt},
                                                {"min", kInt},   {"max", kInt}};

inline ElementwisePlan prepare_output_stage(const Kernels& kernels, Spec acc, Tensors parameters,
                                            Spec result, CodeOptions options) {
  require_type(acc, kInt, "acc");
  const auto* kernel = kernels.output_stage(result.type, options.rounding);
  return {kernel, {acc}, checked(parameters, kOutputStageSignature), result, options.range};
}

}  // namespace jq
