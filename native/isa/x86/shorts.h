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

JQ_INLINE void add_products(I32& sums, I32 a, I32 b);

// See isa/short_pairs.h.
constexpr bool kDealsColumns = true;
template <class Weight>
JQ_INLINE void add_lines(I32* sums, const Weight* first, const Weight* second,
                         const int16_t* codes) {
  using Words = int16_t __attribute__((vector_size(sizeof(I32))));
  const U32 a = load_as<U32>(first), b = load_as<U32>(second);
  const U32 halves[] = {(a & 0xffff) | b << 16, a >> 16 | (b & 0xffff0000)};
  const I32 factors = splat(load_as<int32_t>(codes));
  JQ_UNROLL
  for (int i = 0; i < 2; ++i) {
    I32 even = I32(halves[i] & 0x00ff00ff), odd = I32(halves[i] >> 8 & 0x00ff00ff);
    if constexpr (Weight(-1) < 0) {
      __asm__("vpmaddubsw %2, %1, %0" : "=v"(even) : "v"(splat(0x00010001)), "v"(halves[i]));
      odd = I32(Words(halves[i]) >> 8);
    }
    add_products(sums[2 * i], even, factors);
    add_products(sums[2 * i + 1], odd, factors);
  }
}

}  // namespace jq::JQ_ISA
