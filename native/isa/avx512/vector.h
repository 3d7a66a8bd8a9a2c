// The vector vocabulary (see portable/vector.h) for AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "isa/base.h"

namespace jq::JQ_ISA {

using F32 = float __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));
constexpr int kLanes = 16;
constexpr int kUnroll = 2;
constexpr bool kHasFma = true;

JQ_INLINE __m512i raw(I32 a) { return __m512i(a); }

JQ_INLINE F32 splat(float x) { return _mm512_set1_ps(x); }
JQ_INLINE I32 splat(int32_t x) { return I32(_mm512_set1_epi32(x)); }
JQ_INLINE F32 to_float(I32 a) { return _mm512_cvtepi32_ps(raw(a)); }
JQ_INLINE I32 min(I32 a, I32 b) { return I32(_mm512_min_epi32(raw(a), raw(b))); }
JQ_INLINE I32 max(I32 a, I32 b) { return I32(_mm512_max_epi32(raw(a), raw(b))); }
JQ_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
JQ_INLINE F32 clamp_or_zero(F32 x, F32 low, F32 high) {
  return _mm512_maskz_min_ps(_mm512_cmp_ps_mask(x, x, _CMP_ORD_Q), max(x, low), high);
}
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
JQ_INLINE F32 multiply_subtract(F32 a, F32 b, F32 c) { return _mm512_fnmadd_ps(a, b, c); }

JQ_INLINE I32 round_toward_zero(F32 x) { return I32(_mm512_cvttps_epi32(x)); }
JQ_INLINE I32 round_half_even(F32 x) { return I32(_mm512_cvtps_epi32(x)); }

template <bool kRound>
JQ_INLINE I32 doubling_high_multiply(I32 a, I32 b) {
  const __m512i nudge = _mm512_set1_epi64(kRound ? 1 << 30 : 0);
  const __m512i even = _mm512_mul_epi32(raw(a), raw(b)) + nudge;
  const __m512i odd = _mm512_mul_epi32(_mm512_shuffle_epi32(raw(a), _MM_PERM_DDBB),
                                       _mm512_shuffle_epi32(raw(b), _MM_PERM_DDBB)) +
                      nudge;
  return I32(
      _mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64(even, 31), _mm512_add_epi64(odd, odd)));
}

JQ_INLINE I32 load(const int8_t* from) { return I32(_mm512_cvtepi8_epi32(load_as<__m128i>(from))); }
JQ_INLINE I32 load(const uint8_t* from) {
  return I32(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
}
JQ_INLINE I32 load(const int16_t* from) {
  return I32(_mm512_cvtepi16_epi32(load_as<__m256i>(from)));
}
JQ_INLINE I32 load(const uint16_t* from) {
  return I32(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
}
JQ_INLINE F32 load(const Float16* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }

JQ_INLINE void store(uint8_t* to, const I32* step) {
  store_as(to, _mm512_cvtepi32_epi8(raw(step[0])));
  store_as(to + kLanes, _mm512_cvtepi32_epi8(raw(step[1])));
}
JQ_INLINE void store(uint16_t* to, const I32* step) {
  store_as(to, _mm512_cvtepi32_epi16(raw(step[0])));
  store_as(to + kLanes, _mm512_cvtepi32_epi16(raw(step[1])));
}
JQ_INLINE void store(Float16* to, const F32* step) {
  store_as(to, _mm512_cvtps_ph(step[0], _MM_FROUND_TO_NEAREST_INT));
  store_as(to + kLanes, _mm512_cvtps_ph(step[1], _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace jq::JQ_ISA

#include "isa/emulated.h"
