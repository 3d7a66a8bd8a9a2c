// Weights in blocks (see portable/blocks.h) for NEON with the dot-product extension.
#pragma once

#include "isa/dotprod/in_order.h"
#include "kernels/blocks/base.h"

namespace jq::JQ_ISA {

constexpr int kOctetRows = 8, kOctetSums = 16;
constexpr bool kSpills = false, kSumsIn16Bits = false;
constexpr int kByteOffset = 0;

// All of a step's loads come first. A vector of codes has an octet of two rows.
template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kCodes> lines, int64_t count) {
  static_assert(kVectors <= kPanelVectors);
  using Lines = OctetLines<kCodes>;
  constexpr int kVectorBytes = sizeof(I32), kLines = Lines::kBytes / kLineBytes;
  constexpr int kCodeBytes = Lines::kOctets * kRows * kOctet, kPairs = kCodeBytes / kVectorBytes;
  constexpr int kQuads = 2 * Lines::kOctets;
  JQ_ROLLED
  for (int64_t steps = (count + Lines::kOctets - 1) / Lines::kOctets; steps != 0;) {
    U32 loaded[kLines][kVectors];
    int8x16_t pairs[kPairs + 1];
    for_each_index<kPairs>([&](auto i)
                               JQ_LAMBDA { pairs[i] = load_in_order<i * kVectorBytes>(codes); });
    if constexpr (kCodeBytes % kVectorBytes != 0)
      pairs[kPairs] = vcombine_s8(vld1_s8(codes + kCodeBytes - kOctet), vdup_n_s8(0));
    for_each_index<kLines * kVectors>([&](auto index) JQ_LAMBDA {
      constexpr int kLine = index / kVectors, kVector = index % kVectors;
      loaded[kLine][kVector] =
          U32(load_in_order<kLine * kLineBytes + kVector * kVectorBytes>(lines.first));
    });
    lines.template advance<kVectors>(), codes += kCodeBytes, count_down(steps);
    int8x16_t weights[kQuads][kVectors];
    JQ_UNROLL
    for (int index = 0; index < kQuads * kVectors; ++index) {
      const int quad = index / kVectors, i = index % kVectors;
      const auto line = [&](int at) JQ_LAMBDA { return loaded[at][i]; };
      weights[quad][i] = int8x16_t(lines.template unpack<kByteOffset>(line, quad));
      keep_in_order(weights[quad][i]);
    }
    for_each_index<kQuads * kRows>([&](auto index) JQ_LAMBDA {
      constexpr int kRow = index % kRows, kPlace = place_of<kRows>(kRow, index / kRows);
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        add_quad_in_order<kPlace % kVectorBytes / kQuad>(sums[kRow][i], weights[index / kRows][i],
                                                         pairs[kPlace / kVectorBytes]);
      }
    });
  }
}

}  // namespace jq::JQ_ISA
