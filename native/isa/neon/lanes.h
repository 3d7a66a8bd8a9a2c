// Operations across lanes (see portable/lanes.h) for AArch64 NEON.
#pragma once

#include "vector.h"

namespace jq::JQ_ISA {

constexpr int kRegisters = 32;

JQ_INLINE void transpose_lanes(F32* v) {
  const F32 a = vzip1q_f32(v[0], v[2]), b = vzip2q_f32(v[0], v[2]);
  const F32 c = vzip1q_f32(v[1], v[3]), d = vzip2q_f32(v[1], v[3]);
  v[0] = vzip1q_f32(a, c), v[1] = vzip2q_f32(a, c);
  v[2] = vzip1q_f32(b, d), v[3] = vzip2q_f32(b, d);
}

JQ_INLINE F32 sum_each(const F32* v) {
  return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]));
}

}  // namespace jq::JQ_ISA
