// 64-bit products and saturating packs, for kernels/quick_finish.cc.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

using U64 = uint64_t __attribute__((vector_size(32)));
using Bytes = uint8_t __attribute__((vector_size(32)));

JQ_INLINE I32 odd_to_even(I32 a) { return I32(_mm256_movehdup_ps(F32(a))); }
JQ_INLINE U64 multiply_even(I32 a, I32 b) { return U64(_mm256_mul_epi32(raw(a), raw(b))); }
JQ_INLINE I32 high_halves(U64 even, U64 odd) {
  return I32(_mm256_blend_epi32(_mm256_shuffle_epi32(__m256i(even), 0xf5), __m256i(odd), 0xaa));
}

// Four vectors plus an int16, in their order, saturated to uint8.
JQ_INLINE Bytes pack_bytes(const I32* vectors, int16_t addend) {
  const auto words = [&](int i) JQ_LAMBDA {
    return _mm256_adds_epi16(_mm256_packs_epi32(raw(vectors[i]), raw(vectors[i + 1])),
                             _mm256_set1_epi16(addend));
  };
  return Bytes(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(words(0), words(2)),
                                           _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

template <int kIndex>
JQ_INLINE __m128i sixteen_bytes(Bytes bytes) {
  return _mm256_extracti128_si256(__m256i(bytes), kIndex);
}

}  // namespace jq::JQ_ISA
