// The vector vocabulary (see portable/vector.h) for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "isa/base.h"

namespace jq::JQ_ISA {

using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));
constexpr int kLanes = 8;
constexpr int kUnroll = 4;
constexpr bool kHasFma = true;
constexpr int kPrefetchDistance = 2048;

JQ_INLINE __m256i raw(I32 a) { return __m256i(a); }

JQ_INLINE F32 splat(float x) { return _mm256_set1_ps(x); }
JQ_INLINE I32 splat(int32_t x) { return I32(_mm256_set1_epi32(x)); }
JQ_INLINE F32 to_float(I32 a) { return _mm256_cvtepi32_ps(raw(a)); }
JQ_INLINE I32 min(I32 a, I32 b) { return I32(_mm256_min_epi32(raw(a), raw(b))); }
JQ_INLINE I32 max(I32 a, I32 b) { return I32(_mm256_max_epi32(raw(a), raw(b))); }
JQ_INLINE bool any_negative(I32 a) { return _mm256_movemask_ps(F32(a)) != 0; }
JQ_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
JQ_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
// These return their second operand if it is NaN, and the conversions take NaN to INT32_MIN.
JQ_INLINE F32 clamp_or_zero(F32 x, F32 low, F32 high) { return min(high, max(low, x)); }
JQ_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
JQ_INLINE F32 multiply_subtract(F32 a, F32 b, F32 c) { return _mm256_fnmadd_ps(a, b, c); }

template <class Combiner>
JQ_INLINE F32 fold_lanes(F32 x, Combiner combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, _mm256_permute_ps(x, 0xb1));
}

JQ_INLINE I32 round_toward_zero(F32 x) { return I32(_mm256_cvttps_epi32(x)); }
JQ_INLINE I32 round_half_even(F32 x) { return I32(_mm256_cvtps_epi32(x)); }

template <bool kRound>
JQ_INLINE I32 doubling_high_multiply(I32 a, I32 b) {
  const __m256i nudge = _mm256_set1_epi64x(kRound ? 1 << 30 : 0);
  const __m256i even = _mm256_mul_epi32(raw(a), raw(b)) + nudge;
  const __m256i odd =
      _mm256_mul_epi32(_mm256_shuffle_epi32(raw(a), 0xf5), _mm256_shuffle_epi32(raw(b), 0xf5)) +
      nudge;
  return I32(_mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_add_epi64(odd, odd), 0xaa));
}

JQ_INLINE I32 shift_right(I32 a, I32 count) { return I32(_mm256_srav_epi32(raw(a), raw(count))); }

JQ_INLINE I32 high_multiply(I32 a, I32 b) {
  const __m256i odd =
      _mm256_mul_epi32(_mm256_shuffle_epi32(raw(a), 0xf5), _mm256_shuffle_epi32(raw(b), 0xf5));
  return I32(
      _mm256_blend_epi32(_mm256_srli_epi64(_mm256_mul_epi32(raw(a), raw(b)), 32), odd, 0xaa));
}

JQ_INLINE U32 unsigned_high_multiply(I32 a, I32 b) {
  const __m256i odd =
      _mm256_mul_epu32(_mm256_shuffle_epi32(raw(a), 0xf5), _mm256_shuffle_epi32(raw(b), 0xf5));
  return U32(
      _mm256_blend_epi32(_mm256_srli_epi64(_mm256_mul_epu32(raw(a), raw(b)), 32), odd, 0xaa));
}

JQ_INLINE I32 load(const int8_t* from) { return I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
JQ_INLINE I32 load(const uint8_t* from) { return I32(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
JQ_INLINE I32 load(const int16_t* from) {
  return I32(_mm256_cvtepi16_epi32(load_as<__m128i>(from)));
}
JQ_INLINE I32 load(const uint16_t* from) {
  return I32(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
}
JQ_INLINE F32 load(const Float16* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }

// The packs saturate and work within 128-bit halves, hence the masks and the final permutations.
JQ_INLINE void store(uint8_t* to, const I32* step) {
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packs_epi32(raw(step[0] & 0xff), raw(step[1] & 0xff)),
                          _mm256_packs_epi32(raw(step[2] & 0xff), raw(step[3] & 0xff)));
  store_as(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
JQ_INLINE void store(uint16_t* to, const I32* step) {
  JQ_UNROLL
  for (int i = 0; i < kUnroll; i += 2) {
    const __m256i words = _mm256_packus_epi32(raw(step[i] & 0xffff), raw(step[i + 1] & 0xffff));
    store_as(to + i * kLanes, _mm256_permute4x64_epi64(words, 0xd8));
  }
}
JQ_INLINE void store(Float16* to, const F32* step) {
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) {
    store_as(to + i * kLanes, _mm256_cvtps_ph(step[i], _MM_FROUND_TO_NEAREST_INT));
  }
}

// A shuffle reads 16 entries, and gives 0 for a negative index. Each row of 16 is stored xored with
// the one before it, so that the rows that an index has not yet gone negative for add up to its
// own.
struct ByteTable {
  static constexpr int kStep = 32;
  __m256i row[16];

  JQ_INLINE explicit ByteTable(const uint8_t* entries) {
    for (int i = 0; i < 16; ++i)
      row[i] = _mm256_broadcastsi128_si256(load_as<__m128i>(entries + 16 * i));
    for (int i = 15; i > 0; --i) {
      if (i != 8) row[i] ^= row[i - 1];
    }
  }
  JQ_INLINE void look_up(const uint8_t* indices, uint8_t* to) const {
    const __m256i bytes = load_as<__m256i>(indices);
    __m256i index = bytes & _mm256_set1_epi8(0x7f), lower = {}, upper = {};
    JQ_UNROLL
    for (int i = 0; i < 8; ++i, index = _mm256_sub_epi8(index, _mm256_set1_epi8(16))) {
      lower ^= _mm256_shuffle_epi8(row[i], index);
      upper ^= _mm256_shuffle_epi8(row[i + 8], index);
    }
    store_as(to, _mm256_blendv_epi8(lower, upper, bytes));
  }
};

}  // namespace jq::JQ_ISA

#include "isa/emulated.h"
