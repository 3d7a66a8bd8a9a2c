// 16-bit integers in 32-bit lanes (see portable/product.h). x86 multiplies pairs of them, so the
// upper half of each weight is zero.
#pragma once

#include "kernels/product/base.h"

namespace jq::JQ_ISA {

constexpr int kShortLanes = kLanes;
using Shorts = I32;
using ShortSums = I32;

JQ_INLINE Shorts load_shorts(const int8_t* codes) { return load(codes); }
JQ_INLINE Shorts load_shorts(const uint8_t* codes) { return load(codes); }
JQ_INLINE Shorts load_shorts(const int16_t* weights) {
  return load(reinterpret_cast<const uint16_t*>(weights));
}
JQ_INLINE void store_sums(int32_t* to, ShortSums sums) { store_as(to, sums); }

}  // namespace jq::JQ_ISA
