// The fused kernels' vocabulary (see portable/fused.h) without VNNI, for either vector width. Codes
// are multiplied as 16-bit pairs, by weights that are stored as such.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

constexpr int kFusedProductsPerCycle = kProductsPerCycle;

constexpr int kStagedCodeBytes = 2;
constexpr int kStepDepth = 2;
using StepWeight = int16_t;
JQ_INLINE void store_steps(I32 first, I32 second, uint8_t* to, int64_t stride) {
  using Words = int16_t __attribute__((vector_size(sizeof(I32))));
  JQ_UNROLL
  for (int step = 0; step < 4; ++step) {
    // Each of the step's two bytes goes to the top of a word.
    const U32 quads = U32(step < 2 ? first : second), pairs = step % 2 ? quads >> 16 : quads;
    store_as(to + step * stride, Words((pairs << 8 & 0xffff) | pairs << 16) >> 8);
  }
}
using StepCodes = I32;
using StepWeights = I32;
JQ_INLINE StepCodes load_step_codes(const uint8_t* from) { return splat(load_as<int32_t>(from)); }
JQ_INLINE StepWeights load_step_weights(const uint8_t* from) { return load_as<I32>(from); }
JQ_INLINE void add_step(I32& sums, I32 codes, I32 weights) { add_products(sums, codes, weights); }

inline void stage_steps(const ProductRows rows, const uint8_t** ends) {
  const int64_t run_depth = rows.run_steps * kStepDepth;
  uint8_t* to = rows.scratch;
  for (int row = 0; row < rows.count; ends[row++] = to) {
    for (int64_t step = 0; step < rows.steps; step += rows.run_steps, to += 2 * run_depth) {
      const uint8_t* from = rows.inputs[row] + rows.offsets[step];
      for (int64_t at = 0; at < run_depth; at += sizeof(__m128i)) {
        store_as(to + 2 * at, _mm256_cvtepu8_epi16(load_as<__m128i>(from + at)));
      }
    }
  }
}

constexpr int kStackChannels = kLanes, kStackLines = 2;
using StackWeight = int16_t;
using Stack = I32;
using StackWeights = I32;
template <int kFilled>
JQ_INLINE Stack load_stack(const uint8_t* from, int64_t stride) {
  if constexpr (kFilled == 1) return load(from);
#if defined(__AVX512F__)
  return load_pair(from, from + stride);
#else
  return I32(
      _mm256_cvtepu8_epi16(_mm_unpacklo_epi8(_mm_loadu_si64(from), _mm_loadu_si64(from + stride))));
#endif
}
JQ_INLINE StackWeights load_stack_weights(const uint8_t* from) { return load_as<I32>(from); }
JQ_INLINE void add_stack(I32* sums, I32 codes, I32 weights) { add_products(*sums, codes, weights); }

}  // namespace jq::JQ_ISA

#include "kernels/fused/steps.h"
