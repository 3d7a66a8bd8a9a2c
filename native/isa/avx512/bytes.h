// A register of bytes (see portable/bytes.h) for AVX-512.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

using Bytes = uint8_t __attribute__((vector_size(64)));

// With kHalves, each sum is halved before it is saturated.
template <bool kHalves = false>
JQ_INLINE Bytes pack_bytes(const I32* vectors, int16_t addend) {
  const auto words = [&](int i) JQ_LAMBDA {
    const __m512i sums = _mm512_adds_epi16(_mm512_packs_epi32(raw(vectors[i]), raw(vectors[i + 1])),
                                           _mm512_set1_epi16(addend));
    return kHalves ? _mm512_srai_epi16(sums, 1) : sums;
  };
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bytes(_mm512_permutexvar_epi32(raw(order), _mm512_packus_epi16(words(0), words(2))));
}

struct NibbleTable {
  Bytes entries;

  JQ_INLINE NibbleTable(const int8_t* given, int offset)
      : entries(Bytes(_mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(given))) +
                static_cast<uint8_t>(offset)) {}
  JQ_INLINE U32 look_up(U32 indices) const {
    return U32(_mm512_shuffle_epi8(__m512i(entries), __m512i(indices)));
  }
};

// These give the magnitudes of signed bytes, and bytes that are negated where `signs` is negative.
JQ_INLINE U32 byte_magnitudes(U32 a) { return U32(_mm512_abs_epi8(__m512i(a))); }
JQ_INLINE I32 with_signs(I32 a, U32 signs) {
  return I32(_mm512_mask_sub_epi8(raw(a), _mm512_movepi8_mask(__m512i(signs)), __m512i{}, raw(a)));
}

}  // namespace jq::JQ_ISA
