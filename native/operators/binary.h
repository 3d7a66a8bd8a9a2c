// Combines two arrays of codes. kernels/binary.h says what the parameters mean.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kBinarySignature = {
    {"a scale", kFloat},    {"a zero point", kInt}, {"b scale", kFloat},
    {"b zero point", kInt}, {"scale", kFloat},      {"zero_point", kFloat},
    {"factor", kFloat},     {"low", kFloat},        {"high", kFloat}};

inline ElementwisePlan prepare_binary(const Kernels& kernels, Binary operation, Spec a, Spec b,
                                      Tensors parameters, Spec result, CodeOptions options) {
  require_type(b, a.type, "the second input");
  const auto* kernel = kernels.binary(operation, a.type, result.type, options.rounding);
  return {kernel, {a, b}, checked(parameters, kBinarySignature), result, options.range};
}

}  // namespace jq
