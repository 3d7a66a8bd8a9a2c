// Rounds floats to those that codes stand for, and gives the gradient of that.
#pragma once

#include "operators/quantize.h"
#include "runtime/reduction.h"

namespace jq {

inline ElementwisePlan prepare_fake_quantize(const Kernels& kernels, Spec x, Tensors parameters,
                                             Spec result, CodeOptions options) {
  require_type(x, result.type, "x");
  const auto* kernel = kernels.fake_quantize(x.type, options.rounding);
  return {kernel, {x}, checked(parameters, kQuantizeSignature), result, options.range};
}

// The output is the cotangent of `x`, and the totals are those of the parameters.
inline ReductionPlan prepare_fake_quantize_gradient(const Kernels& kernels, Spec x, Spec cotangent,
                                                    Tensors parameters, Spec result, Specs totals,
                                                    CodeOptions options) {
  require(x.type == result.type && cotangent.type == x.type, "x or cotangent has the wrong dtype");
  const auto* kernel = kernels.fake_quantize_gradient(x.type, options.rounding);
  checked(parameters, kQuantizeSignature);
  return {kernel, Combine::kSum, result, {x, cotangent}, parameters, options.range, totals};
}

}  // namespace jq
