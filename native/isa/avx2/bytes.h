// A register of bytes (see portable/bytes.h) for AVX2.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

using Bytes = uint8_t __attribute__((vector_size(32)));

JQ_INLINE Bytes pack_bytes(const I32* vectors, int16_t addend) {
  const auto words = [&](int i) JQ_LAMBDA {
    return _mm256_adds_epi16(_mm256_packs_epi32(raw(vectors[i]), raw(vectors[i + 1])),
                             _mm256_set1_epi16(addend));
  };
  return Bytes(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(words(0), words(2)),
                                           _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

struct NibbleTable {
  Bytes entries;

  JQ_INLINE NibbleTable(const int8_t* given, int offset)
      : entries(Bytes(_mm256_broadcastsi128_si256(load_as<__m128i>(given))) +
                static_cast<uint8_t>(offset)) {}
  JQ_INLINE U32 look_up(U32 indices) const {
    return U32(_mm256_shuffle_epi8(__m256i(entries), __m256i(indices)));
  }
};

// These give the magnitudes of signed bytes, and bytes that are negated where `signs` is negative.
JQ_INLINE U32 byte_magnitudes(U32 a) { return U32(_mm256_abs_epi8(__m256i(a))); }
JQ_INLINE I32 with_signs(I32 a, U32 signs) { return I32(_mm256_sign_epi8(raw(a), __m256i(signs))); }

}  // namespace jq::JQ_ISA
