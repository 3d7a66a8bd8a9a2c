// The fused kernels' vocabulary (see portable/fused.h) without VNNI, for either vector width. Codes
// are multiplied as 16-bit pairs, by weights that are stored as such.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr int kStepDepth = 2;
constexpr bool kIsDepthMajor = false;
using StepWeight = int16_t;
using StepCodes = I32;
using StepWeights = I32;
JQ_INLINE StepCodes load_step_codes(const uint8_t* from) {
  // Broadcasting four bytes is a plain load. The shuffle keeps two of them, with zeros between.
  I32 pair;
  __asm__("vpshufb %2, %1, %0"
          : "=v"(pair)
          : "v"(splat(load_as<int32_t>(from))), "vm"(splat(static_cast<int32_t>(0x80018000))));
  return pair;
}
JQ_INLINE StepWeights load_step_weights(const uint8_t* from) { return load_as<I32>(from); }
JQ_INLINE void add_step(I32& sums, I32 codes, I32 weights) { add_products(sums, codes, weights); }

constexpr int kStackLines = 2;
using StackWeight = int16_t;
using Stack = I32;
using StackWeights = I32;
template <int kFilled>
JQ_INLINE Stack load_stack(const uint8_t* from, int64_t stride) {
  return kFilled == 1 ? load(from) : load_pair(from, from + stride);
}
JQ_INLINE StackWeights load_stack_weights(const uint8_t* from) { return load_as<I32>(from); }
JQ_INLINE void add_stack(I32* sums, I32 codes, I32 weights) { add_products(*sums, codes, weights); }

}  // namespace jq::JQ_ISA

#include "isa/column_rescaler.h"
#include "kernels/fused/steps.h"
