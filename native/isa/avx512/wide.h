// The vocabulary of avx2/wide.h for AVX-512.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

using U64 = uint64_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));

JQ_INLINE I32 odd_to_even(I32 a) { return I32(_mm512_movehdup_ps(F32(a))); }
JQ_INLINE U64 multiply_even(I32 a, I32 b) { return U64(_mm512_mul_epi32(raw(a), raw(b))); }
JQ_INLINE I32 high_halves(U64 even, U64 odd) {
  return I32(_mm512_mask_shuffle_epi32(__m512i(odd), 0x5555, __m512i(even), _MM_PERM_DDBB));
}

JQ_INLINE Bytes pack_bytes(const I32* vectors, int16_t addend) {
  const auto words = [&](int i) JQ_LAMBDA {
    return _mm512_adds_epi16(_mm512_packs_epi32(raw(vectors[i]), raw(vectors[i + 1])),
                             _mm512_set1_epi16(addend));
  };
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bytes(_mm512_permutexvar_epi32(raw(order), _mm512_packus_epi16(words(0), words(2))));
}

template <int kIndex>
JQ_INLINE __m128i sixteen_bytes(Bytes bytes) {
  return _mm512_extracti32x4_epi32(__m512i(bytes), kIndex);
}

}  // namespace jq::JQ_ISA
