// Products without VNNI (see portable/product.h), for either vector width. vpmaddubsw saturates on
// full-range bytes, so the even and the odd bytes are widened and multiplied as 16-bit pairs.
#pragma once

#include "isa/x86/lines.h"

namespace jq::JQ_ISA {

constexpr int kStagedWidth = 2;
constexpr bool kSignedRows = false;
constexpr int kProductsPerCycle = 32;

JQ_INLINE void add_products(I32& sums, I32 a, I32 b) {
  I32 products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+v"(sums), "=&v"(products)
          : "v"(a), "v"(b));
}

JQ_INLINE void stage_codes(const uint8_t* codes, uint8_t flip, uint8_t* to) {
  JQ_UNROLL
  for (unsigned at = 0; at < kChunk; at += sizeof(U32)) {
    const U32 quads = load_as<U32>(codes + at) ^ flip * 0x01010101u;
    store_as(to + at, quads & 0x00ff00ff);
    store_as(to + kChunk + at, quads >> 8 & 0x00ff00ff);
  }
}

struct Quad {
  I32 even, odd;
};
JQ_INLINE Quad load_quad(const uint8_t* chunk, int64_t index) {
  return {splat(load_as<int32_t>(chunk + index * kQuad)),
          splat(load_as<int32_t>(chunk + kChunk + index * kQuad))};
}

struct Line {
  I32 even[kPanelVectors], odd[kPanelVectors];
};
JQ_INLINE Line load_line(const int8_t* from) {
  using Words = int16_t __attribute__((vector_size(sizeof(I32))));
  Line line;
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    const I32 quads = load_as<I32>(from + i * sizeof(I32));
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(line.even[i]) : "v"(splat(0x00010001)), "v"(quads));
    line.odd[i] = I32(Words(quads) >> 8);
  }
  return line;
}

JQ_INLINE void add_dots(PanelSums& sums, const Quad& codes, const Line& line) {
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    add_products(sums.vector[i], codes.even, line.even[i]);
    add_products(sums.vector[i], codes.odd, line.odd[i]);
  }
}

}  // namespace jq::JQ_ISA
