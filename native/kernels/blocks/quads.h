// `add_octets` (see portable/blocks.h) for a set that adds the products of a quad in one step.
#pragma once

namespace jq::JQ_ISA {

template <Codes kCodes, int kRows, int kVectors>
JQ_INLINE void add_octets(I32 (&sums)[kRows][kVectors], const int8_t* codes,
                          OctetLines<kCodes> lines, int64_t count) {
  // Few sums would wait for each other, so the second quads then get sums of their own.
  constexpr bool kIsSplit = kRows * kVectors <= 2;
  I32 seconds[kRows][kVectors] = {};
  JQ_ROLLED
  for (; count > 0; count -= lines.kOctets, codes += lines.kOctets * kRows * kOctet,
                    lines.template advance<kVectors>()) {
    JQ_UNROLL
    for (int quad = 0; quad < 2 * lines.kOctets; ++quad) {
      I32 weights[kVectors];
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i)
        weights[i] = bit_cast<I32>(lines.template quads<kByteOffset>(i, quad));
      JQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        JQ_UNROLL
        for (int i = 0; i < kVectors; ++i)
          add_half((kIsSplit && quad % 2 ? seconds : sums)[row][i], weights[i],
                   codes + place_of<kRows>(row, quad & ~1), quad % 2);
      }
    }
  }
  for (int row = 0; kIsSplit && row < kRows; ++row) {
    for (int i = 0; i < kVectors; ++i)
      sums[row][i] = bit_cast<I32>(bit_cast<U32>(sums[row][i]) + bit_cast<U32>(seconds[row][i]));
  }
}

}  // namespace jq::JQ_ISA
