// Weights in blocks (see portable/blocks.h) without VNNI, for either vector width. The products of
// 4-bit weights over four octets fit in 16 bits. A byte is taken as two such weights.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 4, kOctetSums = kLanes == 16 ? 16 : 8;
constexpr int kByteOffset = 128;

// Adds the products of the weights' low or high four bits, at the worth of those.
template <int kShift, int kBits, int kRows, int kVectors>
JQ_INLINE void add_nibbles(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                           OctetLines<kBits> lines, int count) {
  I32 pairs[kRows][kVectors] = {}, products;
  JQ_ROLLED
  for (; count > 0; --count, codes += kRows * kOctet, lines.template advance<kVectors>()) {
    JQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      U32 weights[kVectors];
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i)
        weights[i] = lines.template quads<kShift ? kByteOffset : 0>(i, half) >> kShift & 0x0f0f0f0f;
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const I32 quad = splat(load_as<int32_t>(codes + row * kOctet + half * kQuad));
        JQ_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          I32 pair = pairs[row][i];
          __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                  : "+v"(pair), "=&v"(products)
                  : "v"(weights[i]), "v"(quad));
          pairs[row][i] = pair;
        }
      }
    }
  }
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      __asm__("vpmaddwd %2, %1, %0"
              : "=v"(products)
              : "v"(pairs[row][i]), "v"(splat(0x00010001 << kShift)));
      sums[row][i] = I32(U32(sums[row][i]) + U32(products));
    }
  }
}

template <int kBits, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kBits> lines, int64_t count) {
  constexpr int kRun = 4;
  for (; count > 0; count -= kRun) {
    const int run = count < kRun ? count : kRun;
    add_nibbles<0>(sums, codes, lines, run);
    if constexpr (kBits == 8) add_nibbles<4>(sums, codes, lines, run);
    codes += run * kRows * kOctet, lines.first += run * lines.kBytes;
  }
}

}  // namespace jq::JQ_ISA
