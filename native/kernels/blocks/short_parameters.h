// Decodes parameters of 16 bits, for the CPU and CUDA alike.
#pragma once

#include "kernels/blocks/api.h"
#include "vector.h"

namespace jq::JQ_ISA {

// Joint parameters are a scale's exponent, the first 5 bits of its fraction, and 3 bits that are
// the zero point plus 4.
constexpr int kJointZeroPointBits = 3, kJointOffset = 4, kJointScaleShift = 18;

// The type is bfloat16, or uint16 for joint parameters.
JQ_INLINE F32 short_scale(I32 word, Type type) {
  const U32 bits = bit_cast<U32>(word);
  return bit_cast<F32>(type == Type::kUint16 ? bits >> kJointZeroPointBits << kJointScaleShift
                                             : bits << 16);
}

JQ_INLINE I32 joint_zero_point(I32 word) {
  return (word & ((1 << kJointZeroPointBits) - 1)) - kJointOffset;
}

}  // namespace jq::JQ_ISA
