// Stacks of four lines (see portable/fused.h), for the NEON sets with dot products.
#pragma once

#include "kernels/fused/base.h"

namespace jq::JQ_ISA {

constexpr int kStackChannels = 8, kStackLines = kQuad;
using StackWeight = int8_t;
struct Stack {
  int8x16_t first, last;  // four channels each
};
using StackWeights = Stack;

template <int kFilled>
JQ_INLINE Stack load_stack(const uint8_t* from, int64_t stride) {
  const auto line = [&](int i) JQ_LAMBDA {
    return vcombine_s8(load_as<int8x8_t>(from + (i < kFilled ? i : 0) * stride), vdup_n_s8(0));
  };
  const int16x8_t upper = vreinterpretq_s16_s8(vzip1q_s8(line(0), line(1)));
  const int16x8_t lower = vreinterpretq_s16_s8(vzip1q_s8(line(2), line(3)));
  return {vreinterpretq_s8_s16(vzip1q_s16(upper, lower)),
          vreinterpretq_s8_s16(vzip2q_s16(upper, lower))};
}
JQ_INLINE StackWeights load_stack_weights(const uint8_t* from) {
  return {load_as<int8x16_t>(from), load_as<int8x16_t>(from + 16)};
}
JQ_INLINE void add_stack(I32* sums, const Stack& codes, const StackWeights& weights) {
  sums[0] = vdotq_s32(sums[0], codes.first, weights.first);
  sums[1] = vdotq_s32(sums[1], codes.last, weights.last);
}

}  // namespace jq::JQ_ISA
