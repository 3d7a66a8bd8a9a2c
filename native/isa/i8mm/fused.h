// The fused kernels' vocabulary (see portable/fused.h) for NEON with i8mm. One instruction
// multiplies two rows by two columns over eight depths.
#pragma once

#include "isa/dotprod/stacks.h"
#include "isa/i8mm/squares.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 4, kFusedSums = 24;
constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr int kStagedCodeBytes = 1;
constexpr int kStepDepth = 8;
using StepWeight = int8_t;
JQ_INLINE void store_steps(I32 first, I32 second, uint8_t* to, int64_t) {
  store_as(to, vzip1q_s32(first, second)), store_as(to + sizeof(I32), vzip2q_s32(first, second));
}

// Each step of two neighbouring rows becomes one vector. A lone last row is paired with itself.
inline void stage_steps(const ProductRows rows, const uint8_t** ends) {
  uint8_t* to = rows.scratch;
  for (int row = 0; row < rows.count; row += 2) {
    const int other = row + (row + 1 < rows.count);
    for (int64_t first = 0; first < rows.steps; first += rows.run_steps) {
      const uint8_t* upper = rows.inputs[row] + rows.offsets[first];
      const uint8_t* lower = rows.inputs[other] + rows.offsets[first];
      // An odd run also copies the step after its last, which the next run replaces.
      for (int64_t at = 0; at < rows.run_steps * kStepDepth; at += sizeof(I32)) {
        I32 even = load_as<I32>(upper + at), odd = load_as<I32>(lower + at);
        swap_halves(even, odd);
        store_as(to + 2 * at, even), store_as(to + 2 * at + sizeof(I32), odd);
      }
      to += rows.run_steps * sizeof(I32);
    }
    ends[row] = ends[other] = to;
  }
}

// As in kernels/fused/steps.h.
template <int kRows, int kVectors>
JQ_INLINE void add_steps(I32 (&sums)[kRows][kVectors], const uint8_t* const (&inputs)[kRows],
                         const int64_t*, int64_t steps, const uint8_t* weights) {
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
  constexpr int64_t kPairBytes = 2 * kStepDepth;
  int64_t at = -steps * kPairBytes;
  do {
    int8x16_t codes[kPairs];
    JQ_UNROLL
    for (int pair = 0; pair < kPairs; ++pair)
      codes[pair] = load_as<int8x16_t>(inputs[2 * pair] + at);
    for_each_index<kBlocks>([&](auto i) JQ_LAMBDA {
      const int8x16_t columns = load_in_order<i * kPairBytes>(weights);
      JQ_UNROLL
      for (int pair = 0; pair < kPairs; ++pair)
        add_square_in_order(blocks[pair][i], codes[pair], columns);
    });
    weights += kBlocks * kPairBytes;
  } while ((at += kPairBytes) != 0);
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
