// Weights in blocks (see portable/blocks.h) without VNNI, for either vector width. The products of
// small weights over a few octets fit in 16 bits. A weight that takes a whole byte gives its sign
// to the row's code, unless the whole row is one block: then few pairs of its codes could saturate
// vpmaddubsw, and those are spilled.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 4, kOctetSums = kLanes == 16 ? 16 : 8;
constexpr int kByteOffset = 0;
constexpr bool kSpills = true, kSumsIn16Bits = true;

// Adds the products of unsigned and signed bytes. No sum of two of them may exceed 16 bits.
JQ_INLINE void add_bytes(I32& sums, U32 weights, I32 codes) {
  I32 sum = sums, products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(weights), "v"(codes), "v"(splat(0x00010001)));
  sums = sum;
}

// Calls add(sum, weights, codes) for one of a step's quads, with each row and vector.
template <Codes kCodes, int kRows, int kVectors, class Add>
JQ_INLINE void add_quad(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                        const OctetLines<kCodes>& lines, int quad, Add add) {
  U32 weights[kVectors];
  JQ_UNROLL
  for (int i = 0; i < kVectors; ++i) weights[i] = lines.template quads<kByteOffset>(i, quad);
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const I32 own = splat(load_as<int32_t>(codes + place_of<kRows>(row, quad)));
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) add(sums[row][i], weights[i], own);
  }
}

// These two start and continue 16-bit sums.
constexpr auto kStartPairs = [](I32& pairs, U32 weights, I32 codes) JQ_LAMBDA {
  I32 pair;
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(pair) : "v"(weights), "v"(codes));
  pairs = pair;
};
constexpr auto kAddPairs = [](I32& pairs, U32 weights, I32 codes) JQ_LAMBDA {
  I32 pair = pairs, products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+v"(pair), "=&v"(products)
          : "v"(weights), "v"(codes));
  pairs = pair;
};

template <int kRows, int kVectors>
JQ_INLINE void widen_pairs(I32 (&sums)[kRows][kVectors], const I32 (&pairs)[kRows][kVectors]) {
  JQ_UNROLL
  for (int row = 0; row < kRows; ++row) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      I32 products;
      __asm__("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(pairs[row][i]), "v"(splat(0x00010001)));
      sums[row][i] = I32(U32(sums[row][i]) + U32(products));
    }
  }
}

template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kCodes> lines, int64_t count) {
  const auto advance = [&]() JQ_LAMBDA {
    count -= lines.kOctets, codes += lines.kOctets * kRows * kOctet;
    lines.template advance<kVectors>();
  };
  I32 pairs[kRows][kVectors];
  JQ_ROLLED
  while (count > 0) {
    if constexpr (kCodes == Codes::kSixBits) {
      JQ_UNROLL
      for (int quad = 0; quad < 4; quad += 2) {
        add_quad(pairs, codes, lines, quad, kStartPairs);
        add_quad(pairs, codes, lines, quad + 1, kAddPairs);
        widen_pairs(sums, pairs);
      }
      advance();
    } else if constexpr (greatest_small(kCodes) > 0) {
      constexpr int kRun = kCodes == Codes::kFourBits ? 4 : 2;
      add_quad(pairs, codes, lines, 0, kStartPairs), add_quad(pairs, codes, lines, 1, kAddPairs);
      advance();
      JQ_UNROLL
      for (int i = 1; i < kRun; ++i) {
        if (__builtin_expect(count == 0, false)) break;
        add_quad(pairs, codes, lines, 0, kAddPairs), add_quad(pairs, codes, lines, 1, kAddPairs);
        advance();
      }
      widen_pairs(sums, pairs);
    } else {
      const auto add = [](I32& sum, U32 weights, I32 own) JQ_LAMBDA {
        if constexpr (kCodes == Codes::kBytesWithSpills) {
          add_bytes(sum, weights, own);
        } else {
          add_bytes(sum, byte_magnitudes(weights), with_signs(own, weights));
        }
      };
      add_quad(sums, codes, lines, 0, add), add_quad(sums, codes, lines, 1, add);
      advance();
    }
  }
}

// Lists the second code of each pair whose sum exceeds 128, and leaves a zero in its place.
template <class Tile>
JQ_INLINE void spill_pairs(const Tile& tile, int64_t octets) {
  Spill* next = tile.spills;
  const int64_t size = (octets * kOctet + kBlockMultiple - 1) / kBlockMultiple * kBlockMultiple;
  for (int64_t at = 0; at < size * tile.rows; at += kBlockMultiple) {
    const __m256i codes = load_as<__m256i>(tile.codes + at);
    const __m256i sums = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), codes));
    const __m256i moved = _mm256_slli_epi16(_mm256_cmpgt_epi16(sums, _mm256_set1_epi16(128)), 8);
    uint32_t bytes = _mm256_movemask_epi8(moved);
    if (bytes == 0) continue;
    int32_t quads[kBlockMultiple / kQuad];
    store_as(quads, codes & moved), store_as(tile.codes + at, codes & ~moved);
    while (bytes != 0) {
      const uint32_t own = __builtin_ctz(bytes) / kQuad, place = at / kQuad + own;
      next->quad = place / 2 / tile.rows * 2 + place % 2, next->row = place / 2 % tile.rows;
      next++->codes = quads[own];
      bytes &= ~(15u << own * kQuad);
    }
  }
  *next = {};
}

// Adds the products of the codes that `spill_pairs` took out of the rows.
template <int kRows, int kVectors>
JQ_INLINE void add_spills(I32 (&sums)[kRows][kVectors], const RowTile& tile,
                          OctetLines<Codes::kBytesWithSpills> lines) {
  if (tile.spills->codes == 0) return;
  I32 spilled[kRows][kVectors];
  JQ_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    spilled[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  for (const Spill* spill = tile.spills; spill->codes != 0; ++spill) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      add_bytes(spilled[spill->row][i], lines.quads<kByteOffset>(i, spill->quad),
                splat(spill->codes));
    }
  }
  JQ_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = spilled[i / kVectors][i % kVectors];
}

}  // namespace jq::JQ_ISA
