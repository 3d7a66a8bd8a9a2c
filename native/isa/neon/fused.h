// The fused kernels' vocabulary (see portable/fused.h) for plain NEON, in 16 bits.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 4, kFusedSums = 16;
constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr int kStagedCodeBytes = 0;
constexpr int kStepDepth = kQuad;
using StepWeight = int8_t;
JQ_INLINE void store_steps(I32 first, I32 second, uint8_t* to, int64_t stride) {
  const uint8x16_t by_depth = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  store_as(to, vqtbl1q_u8(uint8x16_t(first), by_depth));
  store_as(to + stride, vqtbl1q_u8(uint8x16_t(second), by_depth));
}
using StepCodes = int16x4_t;
struct StepWeights {
  int16x8_t first, last;  // two depths each
};
JQ_INLINE StepCodes load_step_codes(const uint8_t* from) {
  return vget_low_s16(vmovl_s8(load_as<int8x8_t>(from)));
}
JQ_INLINE StepWeights load_step_weights(const uint8_t* from) {
  const auto bytes = load_as<int8x16_t>(from);
  return {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
}
JQ_INLINE void add_step(I32& sums, StepCodes codes, const StepWeights& weights) {
  sums = vmlal_lane_s16(sums, vget_low_s16(weights.first), codes, 0);
  sums = vmlal_high_lane_s16(sums, weights.first, codes, 1);
  sums = vmlal_lane_s16(sums, vget_low_s16(weights.last), codes, 2);
  sums = vmlal_high_lane_s16(sums, weights.last, codes, 3);
}

constexpr int kStackChannels = 8, kStackLines = 1;
using StackWeight = int16_t;
using Stack = int16x8_t;
using StackWeights = int16x8_t;
template <int kFilled>
JQ_INLINE Stack load_stack(const uint8_t* from, int64_t) {
  return vmovl_s8(load_as<int8x8_t>(from));
}
JQ_INLINE StackWeights load_stack_weights(const uint8_t* from) { return load_as<int16x8_t>(from); }
JQ_INLINE void add_stack(I32* sums, Stack codes, StackWeights weights) {
  sums[0] = vmlal_s16(sums[0], vget_low_s16(codes), vget_low_s16(weights));
  sums[1] = vmlal_high_s16(sums[1], codes, weights);
}

}  // namespace jq::JQ_ISA

#include "kernels/fused/steps.h"
