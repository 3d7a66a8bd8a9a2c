// The vocabulary of the fused kernels, in plain C++. This file is its specification.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

// A product's tile has at most this many vectors in a row, and this many in all.
constexpr int kFusedVectors = 4, kFusedSums = 8;
constexpr int kFusedProductsPerCycle = kProductsPerCycle;

// A set that would widen or pair the codes again for each block of columns does that once, in
// `stage_steps`. A code then takes so many bytes of scratch memory.
constexpr int kStagedCodeBytes = 0;
// A step multiplies kStepDepth codes of one row by the weights of kLanes columns. It may wrap.
constexpr int kStepDepth = 1;
using StepWeight = int8_t;
// Stores two quads of each column as the weights of their steps, which are `stride` bytes apart.
JQ_INLINE void store_steps(I32 first, I32 second, uint8_t* to, int64_t stride) {
  for (int i = 0; i < 2 * kQuad; ++i)
    to[i * stride] = (i < kQuad ? first : second) >> i % kQuad * 8;
}
using StepCodes = int32_t;
using StepWeights = int32_t;
JQ_INLINE StepCodes load_step_codes(const uint8_t* from) { return load_as<int8_t>(from); }
JQ_INLINE StepWeights load_step_weights(const uint8_t* from) { return load_as<int8_t>(from); }
JQ_INLINE void add_step(I32& sums, StepCodes codes, StepWeights weights) {
  sums = static_cast<uint32_t>(sums) + codes * weights;
}

// A stack is kStackChannels channels of kStackLines lines, of which only the first kFilled are
// read: the others meet zero weights. Its products are added to a sum for each channel.
constexpr int kStackChannels = 1, kStackLines = 1;
using StackWeight = int8_t;
using Stack = int32_t;
using StackWeights = int32_t;
template <int kFilled>
JQ_INLINE Stack load_stack(const uint8_t* from, int64_t /* line_stride */) {
  return load_step_codes(from);
}
JQ_INLINE StackWeights load_stack_weights(const uint8_t* from) { return load_step_weights(from); }
JQ_INLINE void add_stack(I32* sums, Stack codes, StackWeights weights) {
  add_step(*sums, codes, weights);
}

}  // namespace jq::JQ_ISA

#include "kernels/fused/steps.h"
