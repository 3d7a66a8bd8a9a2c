// Functions of floats, for the kernels whose results have an error bound instead of exact bits.
#pragma once

#include "kernels/memory.h"

namespace jq::JQ_ISA {

constexpr float kInfinity = __builtin_inff();

// Computes a * b + c, which is rounded once if that is no slower.
JQ_INLINE F32 fused(F32 a, F32 b, F32 c) { return kHasFma ? multiply_add(a, b, c) : a * b + c; }

JQ_INLINE float first_lane(F32 x) { return load_as<float>(&x); }
JQ_INLINE float sum_of_lanes(F32 x) {
  return first_lane(fold_lanes(x, [](F32 a, F32 b) JQ_LAMBDA { return a + b; }));
}
JQ_INLINE float greatest_lane(F32 x) {
  return first_lane(fold_lanes(x, [](F32 a, F32 b) JQ_LAMBDA { return max(a, b); }));
}

// Computes exp(x) for x <= 0, within (4 - x) * 2^-23 of its size. It is 0 below -80.
JQ_INLINE F32 exp_of_negative(F32 x) {
  constexpr float kLog2E = 1.44269502f, kUnitSpacing = 0x1.8p23f + 127;
  const F32 biased = fused(x, splat(kLog2E), splat(kUnitSpacing));
  const F32 part = fused(x, splat(kLog2E), kUnitSpacing - biased);
  constexpr float kTerms[] = {0x1.3d0c52p-7f, 0x1.c6b6e4p-5f, 0x1.ebf918p-3f, 0x1.62e428p-1f, 1};
  F32 series = splat(0x1.5c08e4p-10f);
  JQ_UNROLL
  for (const float term : kTerms) series = fused(series, part, splat(term));
  return x < -80.0f ? splat(0.0f) : series * bit_cast<F32>(bit_cast<U32>(biased) << 23);
}

// Its error is below 2^-21.
JQ_INLINE F32 hyperbolic_tangent(F32 x) {
  const I32 sign = bit_cast<I32>(x) & INT32_MIN;
  const F32 small = exp_of_negative(-2.0f * bit_cast<F32>(bit_cast<I32>(x) ^ sign));
  return bit_cast<F32>(bit_cast<I32>((1.0f - small) / (1.0f + small)) ^ sign);
}

}  // namespace jq::JQ_ISA
