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

// Nested parameters have for each superblock a line of float16 factors for the scales, perhaps one
// for the offsets, and then a line of multipliers for each block.
struct NestedLines {
  int64_t factors, multipliers;
};

JQ_INLINE NestedLines nested_lines(const Blocks& blocks, int64_t block) {
  const int shift = blocks.octets * kOctet == kBlockMultiple ? 3 : 4,
            factors = 1 + blocks.has_offsets;
  const int64_t before = block >> shift;
  return {(before << shift) + before * factors, block + (before + 1) * factors};
}

// The scale's multiplier is the low byte, and the offset's the high one. Both are signed.
JQ_INLINE F32 nested_multiplier(I32 word, bool of_offset) {
  return to_float(of_offset ? word >> 8 : bit_cast<I32>(bit_cast<U32>(word) << 24) >> 24);
}

}  // namespace jq::JQ_ISA
