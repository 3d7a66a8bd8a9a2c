// 16-bit integers (see portable/product.h) in the 32-bit lanes of AVX-512. x86 multiplies pairs of
// them, so the upper half of a single weight is zero.
#pragma once

#include "kernels/product/base.h"

namespace jq::JQ_ISA {

constexpr int kShortLanes = kLanes;
constexpr bool kPrefersPairs = false;
using Shorts = I32;
using ShortPair = I32;
using ShortSums = I32;

JQ_INLINE Shorts load_shorts(const int8_t* codes) { return load(codes); }
JQ_INLINE Shorts load_shorts(const uint8_t* codes) { return load(codes); }
JQ_INLINE Shorts load_shorts(const int16_t* weights) {
  return load(reinterpret_cast<const uint16_t*>(weights));
}

template <class T>
JQ_INLINE ShortPair load_pair(const T* first, const T* second) {
  return (load(first) & 0xffff) | I32(U32(load(second)) << 16);
}
JQ_INLINE Shorts first_of(ShortPair pair) { return pair; }
JQ_INLINE Shorts second_of(ShortPair pair) { return pair >> 16; }

JQ_INLINE void add_products(I32& sums, I32 a, I32 b);

JQ_INLINE void store_sums(int32_t* to, ShortSums sums) { store_as(to, sums); }

}  // namespace jq::JQ_ISA
