// Combines two arrays of codes. kernels/binary_parameters.h says what the parameters mean.
#pragma once

#include "runtime/elementwise.h"

namespace jq {

inline const Signature kBinarySignature = {
    {"a scale", kFloat},    {"a zero point", kInt}, {"b scale", kFloat},
    {"b zero point", kInt}, {"scale", kFloat},      {"zero_point", kFloat},
    {"factor", kFloat},     {"low", kFloat},        {"high", kFloat}};

// The operands are each input with its scale and zero point, and then the other parameters.
inline ElementwisePlan prepare_binary(const Kernels& kernels, Binary operation, Tensors in,
                                      Spec result, CodeOptions options) {
  const Spec a = in[0], b = in[3];
  const Tensor parameters[] = {in[1], in[2], in[4], in[5], in[6], in[7], in[8], in[9], in[10]};
  require_type(b, a.type, "the second input");
  const auto* kernel = kernels.binary(operation, a.type, result.type, options.rounding);
  return {kernel, {a, b}, checked({parameters, 9}, kBinarySignature), result, options.range};
}

}  // namespace jq
