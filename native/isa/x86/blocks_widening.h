// Weights in blocks (see portable/blocks.h) without VNNI, for either vector width. The products of
// 4-bit weights over four octets fit in 16 bits. A byte is taken as two such weights, unless the
// whole row is one block: then few pairs of its codes could saturate vpmaddubsw, and those are
// spilled.
#pragma once

#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 4, kOctetSums = kLanes == 16 ? 16 : 8;
constexpr int kByteOffset = 128;
constexpr bool kSpills = true;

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

JQ_INLINE void add_bytes(I32& sums, U32 weights, I32 codes) {
  I32 sum = sums, products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(weights), "v"(codes), "v"(splat(0x00010001)));
  sums = sum;
}

// As `add_octets`, for bytes and for rows that have been through `spill_pairs`.
template <int kRows, int kVectors>
JQ_INLINE void add_with_spills(I32 (&sums)[kRows][kVectors], const RowTile& tile,
                               OctetLines<8> lines, int64_t count) {
  const OctetLines<8> start = lines;
  JQ_ROLLED
  for (const int8_t* codes = tile.codes; count > 0;
       --count, codes += kRows * kOctet, lines.template advance<kVectors>()) {
    JQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      U32 weights[kVectors];
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) weights[i] = lines.template quads<kByteOffset>(i, half);
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const I32 quad = splat(load_as<int32_t>(codes + row * kOctet + half * kQuad));
        JQ_UNROLL
        for (int i = 0; i < kVectors; ++i) add_bytes(sums[row][i], weights[i], quad);
      }
    }
  }
  if (tile.spills->codes == 0) return;
  I32 spilled[kRows][kVectors];
  JQ_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    spilled[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  for (const Spill* spill = tile.spills; spill->codes != 0; ++spill) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      add_bytes(spilled[spill->row][i], start.quads<kByteOffset>(i, spill->quad),
                splat(spill->codes));
    }
  }
  JQ_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = spilled[i / kVectors][i % kVectors];
}

}  // namespace jq::JQ_ISA
