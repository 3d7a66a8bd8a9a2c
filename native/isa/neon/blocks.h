// Weights in blocks (see portable/blocks.h) for plain NEON. A row has no code -128, so a 16-bit
// lane holds two products with bytes, or those of up to four octets with smaller weights.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 3, kOctetSums = 6;
constexpr bool kSpills = false, kSumsIn16Bits = true;
constexpr int kByteOffset = 0;

// Sums for the first two and for the last two columns of a vector, which each take several lanes.
template <class Vector>
struct ColumnPairs {
  Vector left, right;
};

template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void add_step(ColumnPairs<int16x8_t> (&sums)[kRows][kVectors], const int8_t* codes,
                        OctetLines<kCodes> lines) {
  JQ_UNROLL
  for (int quad = 0; quad < 2 * lines.kOctets; ++quad) {
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto own =
          vreinterpretq_s8_s32(splat(load_as<int32_t>(codes + place_of<kRows>(row, quad))));
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const auto weights = vreinterpretq_s8_u32(lines.template quads<kByteOffset>(i, quad));
        const auto [left, right] = sums[row][i];
        sums[row][i] = {vmlal_s8(left, vget_low_s8(weights), vget_low_s8(own)),
                        vmlal_high_s8(right, weights, own)};
      }
    }
  }
}

template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kCodes> lines, int64_t count) {
  constexpr int kRun = kCodes == Codes::kSixBits ? 2 : greatest_small(kCodes) ? 4 : 1;
  ColumnPairs<I32> wide[kRows][kVectors] = {};
  for (; count > 0; count -= kRun) {
    ColumnPairs<int16x8_t> narrow[kRows][kVectors] = {};
    const int run = count < kRun ? count : kRun;
    JQ_ROLLED
    for (int i = 0; i < run; i += lines.kOctets, codes += lines.kOctets * kRows * kOctet,
             lines.template advance<kVectors>())
      add_step(narrow, codes, lines);
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        wide[row][i] = {vpadalq_s16(wide[row][i].left, narrow[row][i].left),
                        vpadalq_s16(wide[row][i].right, narrow[row][i].right)};
      }
    }
  }
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const I32 products = vpaddq_s32(wide[row][i].left, wide[row][i].right);
      sums[row][i] = I32(U32(sums[row][i]) + U32(products));
    }
  }
}

}  // namespace jq::JQ_ISA
