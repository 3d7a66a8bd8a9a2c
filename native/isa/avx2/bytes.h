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

}  // namespace jq::JQ_ISA
