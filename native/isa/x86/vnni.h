// Products with VNNI (see portable/product.h), for either vector width. They are written in
// assembly because GCC copies the sums around the intrinsics.
#pragma once

#include "isa/x86/shorts.h"

#if defined(__AVX512F__)
#define JQ_ENCODING ""
#else
#define JQ_ENCODING "%{vex%} "
#endif

namespace jq::JQ_ISA {

constexpr int kStagedWidth = 1;
constexpr bool kSignedRows = false;

JQ_INLINE void add_products(I32& sums, I32 a, I32 b) {
  __asm__(JQ_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

JQ_INLINE void stage_codes(const uint8_t* codes, uint8_t flip, uint8_t* to) {
  JQ_UNROLL
  for (unsigned at = 0; at < kChunk; at += sizeof(U32)) {
    store_as(to + at, load_as<U32>(codes + at) ^ flip * 0x01010101u);
  }
}

using Quad = I32;
JQ_INLINE Quad load_quad(const uint8_t* chunk, int64_t index) {
  return splat(load_as<int32_t>(chunk + index * kQuad));
}

struct Line {
  I32 vector[kPanelVectors];
};
JQ_INLINE Line load_line(const int8_t* from) {
  Line line;
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) line.vector[i] = load_as<I32>(from + i * sizeof(I32));
  return line;
}

JQ_INLINE void add_dots(PanelSums& sums, Quad codes, const Line& line) {
  JQ_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    I32 sum = sums.vector[i];
    __asm__(JQ_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(line.vector[i]));
    sums.vector[i] = sum;
  }
}

}  // namespace jq::JQ_ISA
