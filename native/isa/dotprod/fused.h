// The fused kernels' vocabulary (see portable/fused.h) for NEON with the dot-product extension.
#pragma once

#include "isa/dotprod/stacks.h"

namespace jq::JQ_ISA {

constexpr int kFusedVectors = 4, kFusedSums = 24;
constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr bool kWidensCodes = false;
constexpr int kStepDepth = kQuad;
constexpr bool kIsDepthMajor = false;
using StepWeight = int8_t;
using StepCodes = int8x8_t;  // Only its first quad is used, so that no load needs to broadcast.
using StepWeights = int8x16_t;
JQ_INLINE StepCodes load_step_codes(const uint8_t* from) { return load_as<int8x8_t>(from); }
JQ_INLINE StepWeights load_step_weights(const uint8_t* from) { return load_as<int8x16_t>(from); }
JQ_INLINE void add_step(I32& sums, StepCodes codes, StepWeights weights) {
  sums = vdotq_lane_s32(sums, weights, codes, 0);
}

}  // namespace jq::JQ_ISA

#include "kernels/fused/steps.h"
