// The fused kernels' vocabulary (see portable/fused.h) for NEON with i8mm. One instruction
// multiplies two rows by two columns over eight depths.
#pragma once

#include "isa/dotprod/stacks.h"
#include "isa/i8mm/squares.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 4, kFusedSums = 24;
constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr bool kWidensCodes = false;
constexpr int kStepDepth = 8;
constexpr bool kIsDepthMajor = false;
using StepWeight = int8_t;

// As in kernels/fused/steps.h. A lone row is paired with itself.
template <int kRows, int kVectors>
JQ_INLINE void add_steps(I32 (&sums)[kRows][kVectors], const uint8_t* const (&inputs)[kRows],
                         const int64_t* offsets, int64_t steps, const uint8_t* weights) {
  static_assert(kRows == 1 || kRows % 2 == 0);
  constexpr int kPairs = (kRows + 1) / 2, kBlocks = 2 * kVectors;
  I32 blocks[kPairs][kBlocks];
  JQ_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    JQ_UNROLL
    for (int i = 0; i < kBlocks; i += 2) {
      blocks[pair][i] = sums[2 * pair][i / 2];
      blocks[pair][i + 1] = sums[(2 * pair + 1) % kRows][i / 2];
      swap_halves(blocks[pair][i], blocks[pair][i + 1]);
    }
  }
  const int64_t* const end = offsets + steps;
  do {
    const int64_t at = *offsets;
    int8x16_t codes[kPairs];
    JQ_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      codes[pair] = vcombine_s8(load_as<int8x8_t>(inputs[2 * pair] + at),
                                load_as<int8x8_t>(inputs[(2 * pair + 1) % kRows] + at));
    }
    JQ_UNROLL
    for (int i = 0; i < kBlocks; ++i, weights += sizeof(int8x16_t)) {
      const auto columns = load_as<int8x16_t>(weights);
      JQ_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        blocks[pair][i] = vmmlaq_s32(blocks[pair][i], codes[pair], columns);
      }
    }
  } while (++offsets != end);
  JQ_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    JQ_UNROLL
    for (int i = 0; i < kBlocks; i += 2) {
      swap_halves(blocks[pair][i], blocks[pair][i + 1]);
      sums[(2 * pair + 1) % kRows][i / 2] = blocks[pair][i + 1];
      sums[2 * pair][i / 2] = blocks[pair][i];
    }
  }
}

}  // namespace jq::JQ_ISA
