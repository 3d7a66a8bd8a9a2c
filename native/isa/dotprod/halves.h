// `add_half` (see portable/blocks.h) for the sets with NEON's dot-product extension.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kByteOffset = 0;

JQ_INLINE void add_half(I32& sums, I32 weights, const int8_t* codes, int half) {
  const int8x16_t bytes = vreinterpretq_s8_s32(weights);
  sums = half ? vdotq_lane_s32(sums, bytes, vld1_s8(codes), 1)
              : vdotq_lane_s32(sums, bytes, vld1_s8(codes), 0);
}

}  // namespace jq::JQ_ISA
