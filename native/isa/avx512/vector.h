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
constexpr int kPrefetchDistance = 2048;

JQ_INLINE __m512i raw(I32 a) { return __m512i(a); }

JQ_INLINE F32 splat(float x) { return _mm512_set1_ps(x); }
JQ_INLINE I32 splat(int32_t x) { return I32(_mm512_set1_epi32(x)); }
JQ_INLINE F32 to_float(I32 a) { return _mm512_cvtepi32_ps(raw(a)); }
JQ_INLINE I32 min(I32 a, I32 b) { return I32(_mm512_min_epi32(raw(a), raw(b))); }
JQ_INLINE I32 max(I32 a, I32 b) { return I32(_mm512_max_epi32(raw(a), raw(b))); }
JQ_INLINE bool any_negative(I32 a) { return _mm512_movepi32_mask(raw(a)) != 0; }
JQ_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
// These return their second operand if it is NaN, and the conversions take NaN to INT32_MIN.
JQ_INLINE F32 clamp_or_zero(F32 x, F32 low, F32 high) { return min(high, max(low, x)); }
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
JQ_INLINE F32 multiply_subtract(F32 a, F32 b, F32 c) { return _mm512_fnmadd_ps(a, b, c); }

template <class Combiner>
JQ_INLINE F32 fold_lanes(F32 x, Combiner combine) {
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0x4e));
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0xb1));
  x = combine(x, _mm512_permute_ps(x, 0x4e));
  return combine(x, _mm512_permute_ps(x, 0xb1));
}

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

JQ_INLINE I32 shift_right(I32 a, I32 count) { return I32(_mm512_srav_epi32(raw(a), raw(count))); }

JQ_INLINE I32 high_multiply(I32 a, I32 b) {
  const __m512i odd = _mm512_mul_epi32(_mm512_shuffle_epi32(raw(a), _MM_PERM_DDBB),
                                       _mm512_shuffle_epi32(raw(b), _MM_PERM_DDBB));
  return I32(
      _mm512_mask_shuffle_epi32(odd, 0x5555, _mm512_mul_epi32(raw(a), raw(b)), _MM_PERM_DDBB));
}

JQ_INLINE U32 unsigned_high_multiply(I32 a, I32 b) {
  const __m512i odd = _mm512_mul_epu32(_mm512_shuffle_epi32(raw(a), _MM_PERM_DDBB),
                                       _mm512_shuffle_epi32(raw(b), _MM_PERM_DDBB));
  return U32(
      _mm512_mask_shuffle_epi32(odd, 0x5555, _mm512_mul_epu32(raw(a), raw(b)), _MM_PERM_DDBB));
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

// Three shuffles, where two narrowing moves would take four.
JQ_INLINE void store(uint8_t* to, const I32* step) {
  const __m512i low_bytes = _mm512_set1_epi32(0x0c080400);
  const __m512i both = _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(raw(step[0]), low_bytes),
                                                0xf0f0f0f0f0f0f0f0, raw(step[1]), low_bytes);
  const I32 order = {0, 4, 8, 12, 1, 5, 9, 13};
  store_as(to, _mm512_castsi512_si256(_mm512_permutexvar_epi32(raw(order), both)));
}
JQ_INLINE void store(uint16_t* to, const I32* step) {
  store_as(to, _mm512_cvtepi32_epi16(raw(step[0])));
  store_as(to + kLanes, _mm512_cvtepi32_epi16(raw(step[1])));
}
JQ_INLINE void store(Float16* to, const F32* step) {
  store_as(to, _mm512_cvtps_ph(step[0], _MM_FROUND_TO_NEAREST_INT));
  store_as(to + kLanes, _mm512_cvtps_ph(step[1], _MM_FROUND_TO_NEAREST_INT));
}

// A faster form of the one in kernels/panel.h.
JQ_INLINE void store_panel(uint8_t* to, const I32* panel, int count) {
  _mm_mask_storeu_epi8(to, (1 << count) - 1, _mm512_cvtepi32_epi8(raw(*panel)));
}

// Without VBMI the smallest thing to permute is a 16-bit word: here, a pair of entries. VBMI is
// worth no instruction set of its own, so it is written in assembly, behind a test.
struct ByteTable {
  static constexpr int kStep = 64;
  __m512i part[4];
  const bool permutes_bytes = has_vbmi;

  JQ_INLINE explicit ByteTable(const uint8_t* entries) {
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) part[i] = load_as<__m512i>(entries + i * kStep);
  }

  JQ_INLINE __m512i pairs(__m512i index, __mmask32 upper) const {
    const __m512i lower = _mm512_mask2_permutex2var_epi16(part[0], index, ~upper, part[1]);
    return _mm512_mask2_permutex2var_epi16(part[2], lower, upper, part[3]);
  }
  JQ_INLINE void look_up(const uint8_t* indices, uint8_t* to) const {
    const __m512i bytes = load_as<__m512i>(indices), eight = _mm512_set1_epi16(8);
    if (permutes_bytes) {
      __m512i lower = bytes, upper = bytes;
      __asm__ volatile("vpermi2b %3, %2, %0\n\tvpermi2b %5, %4, %1"
                       : "+&v"(lower), "+v"(upper)
                       : "v"(part[0]), "v"(part[1]), "v"(part[2]), "v"(part[3]));
      return store_as(to, _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), lower, upper));
    }
    const __m512i even =
        pairs(_mm512_srli_epi16(bytes, 1), _mm512_test_epi16_mask(bytes, _mm512_set1_epi16(0x80)));
    const __m512i odd = pairs(_mm512_srli_epi16(bytes, 9), _mm512_movepi16_mask(bytes));
    store_as(to,
             _mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa,
                                    _mm512_srlv_epi16(even, _mm512_slli_epi16(bytes, 3) & eight),
                                    _mm512_sllv_epi16(odd, ~_mm512_srli_epi16(bytes, 5) & eight)));
  }
};

}  // namespace jq::JQ_ISA

#include "isa/emulated.h"
