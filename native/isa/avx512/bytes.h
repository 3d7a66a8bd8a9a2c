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

}  // namespace jq::JQ_ISA
