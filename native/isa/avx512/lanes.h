// Operations across lanes (see portable/lanes.h) for AVX-512.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

constexpr int kRegisters = 32;

// Gives every second lane of two vectors, from lane `first` on.
JQ_INLINE F32 every_second(F32 a, F32 b, int first) {
  const I32 even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, raw(even + first), b);
}

JQ_INLINE void transpose_lanes(F32* v) {
  JQ_UNROLL
  for (int round = 0; round < 4; ++round) {
    F32 next[kLanes];
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) next[i] = every_second(v[i % 8 * 2], v[i % 8 * 2 + 1], i / 8);
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}

template <int kCount = kLanes>
JQ_INLINE F32 sum_each(const F32* v) {
  if constexpr (kCount == 1) {
    return *v;
  } else {
    const F32 a = sum_each<kCount / 2>(v), b = sum_each<kCount / 2>(v + kCount / 2);
    return every_second(a, b, 0) + every_second(a, b, 1);
  }
}

}  // namespace jq::JQ_ISA
