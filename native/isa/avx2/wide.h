// 64-bit products, for kernels/quick_finish.cc.
#pragma once

#include "bytes.h"

namespace jq::JQ_ISA {

using U64 = uint64_t __attribute__((vector_size(32)));

JQ_INLINE I32 odd_to_even(I32 a) { return I32(_mm256_movehdup_ps(F32(a))); }
JQ_INLINE U64 multiply_even(I32 a, I32 b) { return U64(_mm256_mul_epi32(raw(a), raw(b))); }
JQ_INLINE I32 high_halves(U64 even, U64 odd) {
  return I32(_mm256_blend_epi32(_mm256_shuffle_epi32(__m256i(even), 0xf5), __m256i(odd), 0xaa));
}

template <int kIndex>
JQ_INLINE __m128i sixteen_bytes(Bytes bytes) {
  return _mm256_extracti128_si256(__m256i(bytes), kIndex);
}

}  // namespace jq::JQ_ISA
