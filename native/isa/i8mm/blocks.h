// Weights in blocks (see portable/blocks.h) for NEON with i8mm. One instruction multiplies an octet
// of two rows by one of two columns. An odd last row takes dot products.
#pragma once

#include "isa/dotprod/halves.h"
#include "isa/i8mm/squares.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 8, kOctetSums = 16;
constexpr bool kSpills = false, kSumsIn16Bits = false;

template <int kRows, int kVectors>
JQ_INLINE void swap_halves(I32 (&sums)[kRows][kVectors]) {
  JQ_UNROLL
  for (int row = 0; row + 1 < kRows; row += 2) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) swap_halves(sums[row][i], sums[row + 1][i]);
  }
}

template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kCodes> lines, int64_t count) {
  swap_halves(sums);
  JQ_ROLLED
  for (; count > 0; count -= lines.kOctets, codes += lines.kOctets * kRows * kOctet,
                    lines.template advance<kVectors>()) {
    JQ_UNROLL
    for (int index = 0; index < lines.kOctets * kVectors; ++index) {
      const int i = index % kVectors, quad = index / kVectors * 2;
      const I32 first = bit_cast<I32>(lines.template quads<kByteOffset>(i, quad));
      const I32 second = bit_cast<I32>(lines.template quads<kByteOffset>(i, quad + 1));
      const int8x16_t left = vreinterpretq_s8_s32(vzip1q_s32(first, second));
      const int8x16_t right = vreinterpretq_s8_s32(vzip2q_s32(first, second));
      JQ_UNROLL
      for (int row = 0; row + 1 < kRows; row += 2) {
        const int8x16_t pair = vld1q_s8(codes + place_of<kRows>(row, quad));
        sums[row][i] = vmmlaq_s32(sums[row][i], pair, left);
        sums[row + 1][i] = vmmlaq_s32(sums[row + 1][i], pair, right);
      }
      if constexpr (kRows % 2 == 1) {
        add_half(sums[kRows - 1][i], first, codes + place_of<kRows>(kRows - 1, quad), 0);
        add_half(sums[kRows - 1][i], second, codes + place_of<kRows>(kRows - 1, quad), 1);
      }
    }
  }
  swap_halves(sums);
}

}  // namespace jq::JQ_ISA
