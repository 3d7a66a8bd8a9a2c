// 16-bit integers (see portable/product.h) for every NEON set.
#pragma once

#include "kernels/product/base.h"

namespace jq::JQ_ISA {

constexpr bool kSignedRows = true;

constexpr int kShortLanes = 8;
using Shorts = int16x8_t;
struct ShortSums {
  I32 low, high;
};

JQ_INLINE Shorts load_shorts(const int8_t* codes) { return vmovl_s8(vld1_s8(codes)); }
JQ_INLINE Shorts load_shorts(const uint8_t* codes) {
  return vreinterpretq_s16_u16(vmovl_u8(vld1_u8(codes)));
}
JQ_INLINE Shorts load_shorts(const int16_t* weights) { return vld1q_s16(weights); }

JQ_INLINE void add_products(ShortSums& sums, Shorts codes, Shorts weights) {
  sums.low = vmlal_s16(sums.low, vget_low_s16(codes), vget_low_s16(weights));
  sums.high = vmlal_high_s16(sums.high, codes, weights);
}

JQ_INLINE void store_sums(int32_t* to, ShortSums sums) {
  vst1q_s32(to, sums.low);
  vst1q_s32(to + kLanes, sums.high);
}

JQ_INLINE int8x16_t load_flipped(const uint8_t* codes, uint8_t flip) {
  return vreinterpretq_s8_u8(vld1q_u8(codes) ^ vdupq_n_u8(flip));
}

}  // namespace jq::JQ_ISA

#include "isa/short_pairs.h"
