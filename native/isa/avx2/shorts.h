// 16-bit integers (see portable/product.h) in the 32-bit lanes of two AVX2 registers. x86
// multiplies pairs of them, so the upper half of a single weight is zero.
#pragma once

#include "kernels/product/base.h"

namespace jq::JQ_ISA {

constexpr int kShortLanes = 2 * kLanes;
constexpr bool kPrefersPairs = true;
// Unpacking works within 128 bits, so `low` has lanes 0 to 3 and 8 to 11, and `high` the others.
struct Shorts {
  I32 low, high;
};
using ShortPair = Shorts;
using ShortSums = Shorts;

JQ_INLINE __m256i load_words(const int8_t* from) {
  return _mm256_cvtepi8_epi16(load_as<__m128i>(from));
}
JQ_INLINE __m256i load_words(const uint8_t* from) {
  return _mm256_cvtepu8_epi16(load_as<__m128i>(from));
}
JQ_INLINE __m256i load_words(const int16_t* from) { return load_as<__m256i>(from); }
JQ_INLINE ShortPair pair_words(__m256i first, __m256i second) {
  return {I32(_mm256_unpacklo_epi16(first, second)), I32(_mm256_unpackhi_epi16(first, second))};
}

template <class T>
JQ_INLINE Shorts load_shorts(const T* from) {
  return pair_words(load_words(from), _mm256_setzero_si256());
}

template <class T>
JQ_INLINE ShortPair load_pair(const T* first, const T* second) {
  return pair_words(load_words(first), load_words(second));
}
JQ_INLINE Shorts first_of(ShortPair pair) { return pair; }
JQ_INLINE Shorts second_of(ShortPair pair) { return {pair.low >> 16, pair.high >> 16}; }

JQ_INLINE void add_products(I32& sums, I32 a, I32 b);
JQ_INLINE void add_products(ShortSums& sums, Shorts a, Shorts b) {
#if defined(__AVXVNNI__)
  add_products(sums.low, a.low, b.low), add_products(sums.high, a.high, b.high);
#else  // These intrinsics can read the weights from memory, since few fit in the registers.
  sums.low = I32(U32(sums.low) + U32(_mm256_madd_epi16(raw(a.low), raw(b.low))));
  sums.high = I32(U32(sums.high) + U32(_mm256_madd_epi16(raw(a.high), raw(b.high))));
#endif
}

JQ_INLINE void store_sums(int32_t* to, ShortSums sums) {
  auto* const quarters = reinterpret_cast<__m128i*>(to);
  _mm256_storeu2_m128i(quarters + 2, quarters, raw(sums.low));
  _mm256_storeu2_m128i(quarters + 3, quarters + 1, raw(sums.high));
}

}  // namespace jq::JQ_ISA
