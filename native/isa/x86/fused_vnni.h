// The fused kernels' vocabulary (see portable/fused.h) with VNNI, for either vector width.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

constexpr int kFusedProductsPerCycle = kLanes * kQuad;

constexpr int kStagedCodeBytes = 0;
constexpr int kStepDepth = kQuad;
using StepWeight = int8_t;
JQ_INLINE void store_steps(I32 first, I32 second, uint8_t* to, int64_t stride) {
  store_as(to, first), store_as(to + stride, second);
}
using StepCodes = I32;
using StepWeights = I32;
JQ_INLINE StepCodes load_step_codes(const uint8_t* from) { return splat(load_as<int32_t>(from)); }
JQ_INLINE StepWeights load_step_weights(const uint8_t* from) { return load_as<I32>(from); }
JQ_INLINE void add_step(I32& sums, I32 codes, I32 weights) { add_quads(sums, codes, weights); }

constexpr int kStackChannels = kLanes, kStackLines = kQuad;
using StackWeight = int8_t;
using Stack = I32;
using StackWeights = I32;

// The lines are put side by side in one register, which is then transposed.
template <int kFilled>
JQ_INLINE Stack load_stack(const uint8_t* from, int64_t stride) {
  if constexpr (kFilled == 1) return load(from);
  const __m128i by_channel = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
#if defined(__AVX512F__)
  const auto line = [&](int i) JQ_LAMBDA { return load_as<__m128i>(from + i * stride); };
  __m512i lines = _mm512_inserti32x4(_mm512_zextsi128_si512(line(0)), line(1), 1);
  if constexpr (kFilled > 2) lines = _mm512_inserti32x4(lines, line(2), 2);
  if constexpr (kFilled > 3) lines = _mm512_inserti32x4(lines, line(3), 3);
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return I32(_mm512_shuffle_epi8(_mm512_permutexvar_epi32(raw(order), lines),
                                 _mm512_broadcast_i32x4(by_channel)));
#else
  const auto line = [&](int i) JQ_LAMBDA {
    return _mm256_set1_epi64x(load_as<int64_t>(from + i * stride));
  };
  __m256i lines = _mm256_blend_epi32(line(0), line(1), 0x0c);
  if constexpr (kFilled > 2) lines = _mm256_blend_epi32(lines, line(2), 0x30);
  if constexpr (kFilled > 3) lines = _mm256_blend_epi32(lines, line(3), 0xc0);
  const I32 order = {0, 2, 4, 6, 1, 3, 5, 7};
  return I32(_mm256_shuffle_epi8(_mm256_permutevar8x32_epi32(lines, raw(order)),
                                 _mm256_broadcastsi128_si256(by_channel)));
#endif
}
JQ_INLINE StackWeights load_stack_weights(const uint8_t* from) { return load_as<I32>(from); }
JQ_INLINE void add_stack(I32* sums, I32 codes, I32 weights) { add_quads(*sums, codes, weights); }

}  // namespace jq::JQ_ISA

#include "kernels/fused/steps.h"
