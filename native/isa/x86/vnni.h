// Products with VNNI (see portable/product.h), for either vector width. They are written in
// assembly because GCC copies the sums around the intrinsics.
#pragma once

#include "isa/x86/lines.h"

#if defined(__AVX512F__)
#define JQ_ENCODING ""
#else
#define JQ_ENCODING "%{vex%} "
#endif

namespace jq::JQ_ISA {

constexpr int kStagedWidth = 1;
constexpr bool kSignedRows = false;

// Each lane gains the products of its two int16, or of its four uint8 codes and int8 weights.
#if !JQ_MODELS_INSTRUCTIONS
JQ_INLINE void add_products(I32& sums, I32 a, I32 b) {
  __asm__(JQ_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}
JQ_INLINE void add_quads(I32& sums, I32 codes, I32 weights) {
  I32 sum = sums;
  __asm__(JQ_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(weights));
  sums = sum;
}
#else
// A software model, for tests on processors that lack the instructions.
template <int kBits>
JQ_INLINE U32 signed_part(I32 a, int index) {
  return U32(I32(U32(a) << (32 - kBits * (index + 1))) >> (32 - kBits));
}
inline void add_products(I32& sums, I32 a, I32 b) {
  for (int i = 0; i < 2; ++i) sums = I32(U32(sums) + signed_part<16>(a, i) * signed_part<16>(b, i));
}
inline void add_quads(I32& sums, I32 codes, I32 weights) {
  for (int i = 0; i < kQuad; ++i) {
    sums = I32(U32(sums) + (U32(codes) >> 8 * i & 0xff) * signed_part<8>(weights, i));
  }
}
#endif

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
  for (int i = 0; i < kPanelVectors; ++i) add_quads(sums.vector[i], codes, line.vector[i]);
}

}  // namespace jq::JQ_ISA
