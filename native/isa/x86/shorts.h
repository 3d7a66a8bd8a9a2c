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

using ShortPair = I32;
JQ_INLINE Shorts first_of(ShortPair pair) { return pair; }

template <class T>
JQ_INLINE ShortPair load_pair(const T* first, const T* second) {
#if !defined(__AVX512F__)
  if constexpr (sizeof(T) == 1) {
    const __m128i bytes = _mm_unpacklo_epi8(_mm_loadu_si64(first), _mm_loadu_si64(second));
    return I32(T(-1) < 0 ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
  }
#endif
  return (load(first) & 0xffff) | I32(U32(load(second)) << 16);
}

JQ_INLINE void store_sums(int32_t* to, ShortSums sums) { store_as(to, sums); }

}  // namespace jq::JQ_ISA
