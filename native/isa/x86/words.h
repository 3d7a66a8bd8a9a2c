// A register of 16-bit integers (see portable/words.h), for either vector width. Unpacking and
// packing both work within 128 bits, so no lane has to cross.
#pragma once

#include "bytes.h"

namespace jq::JQ_ISA {

using Words = int16_t __attribute__((vector_size(sizeof(Bytes))));
using UnsignedWords = uint16_t __attribute__((vector_size(sizeof(Bytes))));

#if defined(__AVX512F__)
#define JQ_PAIRWISE(name, a, b) _mm512_##name(__m512i(a), __m512i(b))
JQ_INLINE bool any_below(UnsignedWords a, UnsignedWords b) {
  return JQ_PAIRWISE(cmplt_epu16_mask, a, b) != 0;
}
#else
#define JQ_PAIRWISE(name, a, b) _mm256_##name(__m256i(a), __m256i(b))
JQ_INLINE bool any_below(UnsignedWords a, UnsignedWords b) {
  const __m256i shortfall = JQ_PAIRWISE(subs_epu16, b, a);
  return !_mm256_testz_si256(shortfall, shortfall);
}
#endif

JQ_INLINE Words interleave(Bytes a, Bytes b, int half) {
  return Words(half ? JQ_PAIRWISE(unpackhi_epi8, a, b) : JQ_PAIRWISE(unpacklo_epi8, a, b));
}

JQ_INLINE Words weigh_bytes(Bytes a, Bytes a_weight, Bytes b, Bytes b_weight, int half) {
  return Words(
      JQ_PAIRWISE(maddubs_epi16, interleave(a_weight, b_weight, 0), interleave(a, b, half)));
}

JQ_INLINE Words widen_bytes(Bytes bytes, int half) { return interleave(bytes, Bytes{}, half); }

JQ_INLINE I32 join_words(Words low, Words high, int half) {
  return I32(half ? JQ_PAIRWISE(unpackhi_epi16, low, high)
                  : JQ_PAIRWISE(unpacklo_epi16, low, high));
}

JQ_INLINE I32 multiply_words(Words a, Words b, int half) {
  return join_words(Words(JQ_PAIRWISE(mullo_epi16, a, b)), Words(JQ_PAIRWISE(mulhi_epi16, a, b)),
                    half);
}

JQ_INLINE Words pack_to_words(I32 a, I32 b) { return Words(JQ_PAIRWISE(packs_epi32, a, b)); }
JQ_INLINE Bytes pack_to_int8(Words a, Words b) { return Bytes(JQ_PAIRWISE(packs_epi16, a, b)); }
JQ_INLINE Words add_words(Words a, Words b) { return Words(JQ_PAIRWISE(adds_epi16, a, b)); }

#undef JQ_PAIRWISE

}  // namespace jq::JQ_ISA
