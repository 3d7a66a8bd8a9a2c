// The fused kernels' vocabulary (see portable/fused.h) for NEON with the dot-product extension.
#pragma once

#include "isa/dotprod/in_order.h"
#include "isa/dotprod/stacks.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 4, kFusedSums = 24;
constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr int kStagedCodeBytes = 0;
constexpr int kStepDepth = kQuad;
using StepWeight = int8_t;
JQ_INLINE void store_steps(I32 first, I32 second, uint8_t* to, int64_t stride) {
  store_as(to, first), store_as(to + stride, second);
}

// As in kernels/fused/steps.h. A row's codes are loaded some rows before their products.
template <int kRows, int kVectors>
JQ_INLINE void add_steps(I32 (&sums)[kRows][kVectors], const uint8_t* const (&inputs)[kRows],
                         const int64_t* offsets, int64_t steps, const uint8_t* weights) {
  constexpr int kVectorBytes = sizeof(int8x16_t), kAhead = kRows < 3 ? kRows : 3;
  do {
    const int64_t at = *offsets++;
    int8x16_t factors[kVectors], codes[kRows];
    for_each_index<kVectors>(
        [&](auto i) JQ_LAMBDA { factors[i] = load_in_order<i * kVectorBytes>(weights); });
    weights += kVectors * kVectorBytes, count_down(steps);
    JQ_UNROLL
    for (int row = 0; row < kAhead; ++row) codes[row] = load_quad_in_order(inputs[row], at);
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) add_quad_in_order<0>(sums[row][i], factors[i], codes[row]);
      if (row + kAhead < kRows) codes[row + kAhead] = load_quad_in_order(inputs[row + kAhead], at);
    }
  } while (steps != 0);
}

}  // namespace jq::JQ_ISA
