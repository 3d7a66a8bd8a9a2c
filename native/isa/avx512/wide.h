// The vocabulary of avx2/wide.h for AVX-512.
#pragma once

#include "bytes.h"

namespace jq::JQ_ISA {

using U64 = uint64_t __attribute__((vector_size(64)));

JQ_INLINE I32 odd_to_even(I32 a) { return I32(_mm512_movehdup_ps(F32(a))); }
JQ_INLINE U64 multiply_even(I32 a, I32 b) { return U64(_mm512_mul_epi32(raw(a), raw(b))); }
JQ_INLINE I32 high_halves(U64 even, U64 odd) {
  return I32(_mm512_mask_shuffle_epi32(__m512i(odd), 0x5555, __m512i(even), _MM_PERM_DDBB));
}

template <int kIndex>
JQ_INLINE __m128i sixteen_bytes(Bytes bytes) {
  return _mm512_extracti32x4_epi32(__m512i(bytes), kIndex);
}

}  // namespace jq::JQ_ISA
