// Weights in blocks (see portable/blocks.h) for plain NEON. A row has no code -128, so a 16-bit
// lane holds two products with bytes, or those of four octets with 4-bit weights.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 3, kOctetSums = 6;
constexpr bool kSpills = false;
constexpr int kByteOffset = 0;

// Sums for the first two and for the last two columns of a vector, which each take several lanes.
template <class Vector>
struct ColumnPairs {
  Vector left, right;
};

template <int kBits, int kRows, int kVectors>
JQ_INLINE void add_octet(ColumnPairs<int16x8_t> (&sums)[kRows][kVectors], const int8_t* codes,
                         OctetLines<kBits> lines) {
  JQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto quad =
          vreinterpretq_s8_s32(splat(load_as<int32_t>(codes + row * kOctet + half * kQuad)));
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const auto weights = vreinterpretq_s8_u32(lines.template quads<kByteOffset>(i, half));
        const auto [left, right] = sums[row][i];
        sums[row][i] = {vmlal_s8(left, vget_low_s8(weights), vget_low_s8(quad)),
                        vmlal_high_s8(right, weights, quad)};
      }
    }
  }
}

template <int kBits, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kBits> lines, int64_t count) {
  constexpr int kRun = kBits == 4 ? 4 : 1;
  ColumnPairs<I32> wide[kRows][kVectors] = {};
  for (; count > 0; count -= kRun) {
    ColumnPairs<int16x8_t> narrow[kRows][kVectors] = {};
    const int run = count < kRun ? count : kRun;
    JQ_ROLLED
    for (int i = 0; i < run; ++i, codes += kRows * kOctet, lines.template advance<kVectors>())
      add_octet(narrow, codes, lines);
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
