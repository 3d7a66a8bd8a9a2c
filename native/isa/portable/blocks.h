// The vocabulary of the kernels for weights in blocks, in plain C++. This file is its
// specification.
//
// A set defines `add_octets`, which adds the products of `count` octets of rows and of weights to a
// tile of sums, where they may wrap. Or it defines `add_half`, and includes quads.h.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

// The most rows of a tile, and how many vectors of its sums fit in the registers.
constexpr int kOctetRows = 2, kOctetSums = 4;
// Whether it also defines `spill_pairs` and `add_spills`, as x86/blocks_widening.h does,
// and whether it adds products in 16 bits, which makes small weights faster.
constexpr bool kSpills = false, kSumsIn16Bits = false;
// 8-bit weights are multiplied with this added: 0 as int8, or 128 as uint8.
constexpr int kByteOffset = 0;

// Adds to each lane the dot product of its four weights with the first or the second quad of codes.
JQ_INLINE void add_half(I32& sums, I32 weights, const int8_t* codes, int half) {
  int32_t dot = 0;
  for (int i = 0; i < kQuad; ++i)
    dot += static_cast<int8_t>(weights >> 8 * i) * codes[half * kQuad + i];
  sums = static_cast<int32_t>(static_cast<uint32_t>(sums) + dot);
}

}  // namespace jq::JQ_ISA

#include "kernels/blocks/quads.h"
