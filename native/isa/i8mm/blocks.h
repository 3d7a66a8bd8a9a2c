// Weights in blocks (see portable/blocks.h) for NEON with i8mm. One instruction multiplies an octet
// of two rows by one of two columns. An odd last row takes dot products.
#pragma once

#include "isa/i8mm/squares.h"
#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 24, kOctetSums = 24;
constexpr bool kSpills = false, kSumsIn16Bits = false;
constexpr int kByteOffset = 0;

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
  // GCC would otherwise make this mask anew in each step.
  if constexpr (kCodes == Codes::kFourBits) __asm__("" : "+w"(lines.low_nibbles));
  JQ_ROLLED
  for (; count > 0; count -= lines.kOctets, codes += lines.kOctets * kRows * kOctet,
                    lines.template advance<kVectors>()) {
    // Two vectors at a time leave enough registers for the sums.
    constexpr int kGroup = kVectors < 2 ? 1 : 2, kGroups = kVectors / kGroup;
    for_each_index<OctetLines<kCodes>::kOctets * kGroups>([&](auto index) JQ_LAMBDA {
      constexpr int kFirst = index % kGroups * kGroup, kQuadIndex = index / kGroups * 2;
      int8x16_t columns[kGroup][2];
      JQ_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const I32 first = I32(lines.template quads<kByteOffset>(kFirst + i, kQuadIndex));
        const I32 second = I32(lines.template quads<kByteOffset>(kFirst + i, kQuadIndex + 1));
        if constexpr (kRows % 2 == 1) {
          const int8x8_t last = vld1_s8(codes + place_of<kRows>(kRows - 1, kQuadIndex));
          I32& own = sums[kRows - 1][kFirst + i];
          own = vdotq_lane_s32(own, int8x16_t(first), last, 0);
          own = vdotq_lane_s32(own, int8x16_t(second), last, 1);
        }
        columns[i][0] = int8x16_t(vzip1q_s32(first, second));
        columns[i][1] = int8x16_t(vzip2q_s32(first, second));
      }
      for_each_index<kRows / 2>([&](auto pair) JQ_LAMBDA {
        const int8x16_t rows =
            load_in_order<place_of<kRows>(2 * pair, 0)>(codes + place_of<kRows>(0, kQuadIndex));
        JQ_UNROLL
        for (int i = 0; i < 2 * kGroup; ++i)
          add_square_in_order(sums[2 * pair + i % 2][kFirst + i / 2], rows, columns[i / 2][i % 2]);
      });
    });
  }
  swap_halves(sums);
}

}  // namespace jq::JQ_ISA
