// Takes int32 sums of `summands` codes each, over a positive `divisor`, to codes with one rounding.
// Each sum must still fit in an int32 once `summands` input zero points are taken from it.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kRoundSumsSignature = {{"summands", kInt},      {"divisor", kInt},
                                              {"input scale", kFloat}, {"input zero_point", kInt},
                                              {"scale", kFloat},       {"zero_point", kFloat}};

inline ElementwisePlan prepare_round_sums(const Kernels& kernels, Spec sums, Tensors parameters,
                                          Spec result, CodeOptions options) {
  require_type(sums, kInt, "sums");
  const auto* kernel = kernels.round_sums(result.type, options.rounding);
  return {kernel, {sums}, checked(parameters, kRoundSumsSignature), result, options.range};
}

}  // namespace jq
