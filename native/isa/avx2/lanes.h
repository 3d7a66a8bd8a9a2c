// Operations across lanes (see portable/lanes.h) for AVX2.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

constexpr int kRegisters = 16;

JQ_INLINE void transpose_lanes(F32* v) {
  F32 quarters[kLanes];  // Each half of these has one column of four rows.
  JQ_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const F32 a = _mm256_unpacklo_ps(v[i], v[i + 2]), c = _mm256_unpacklo_ps(v[i + 1], v[i + 3]);
    const F32 b = _mm256_unpackhi_ps(v[i], v[i + 2]), d = _mm256_unpackhi_ps(v[i + 1], v[i + 3]);
    quarters[i] = _mm256_unpacklo_ps(a, c), quarters[i + 1] = _mm256_unpackhi_ps(a, c);
    quarters[i + 2] = _mm256_unpacklo_ps(b, d), quarters[i + 3] = _mm256_unpackhi_ps(b, d);
  }
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x31);
  }
}

JQ_INLINE F32 sum_each(const F32* v) {
  const auto pairs = [](F32 a, F32 b) JQ_LAMBDA {
    return F32(_mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd));
  };
  const F32 low = pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  const F32 high = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

}  // namespace jq::JQ_ISA
