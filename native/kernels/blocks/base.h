// What every instruction set's blocks.h starts from.
#pragma once

#include "bytes.h"
#include "kernels/blocks/api.h"
#include "kernels/product/base.h"

namespace jq::JQ_ISA {

// About so many bytes of weights must be on their way to use the memory's bandwidth. The processors
// that have only AVX2 track fewer misses, and are slower with more.
constexpr int kBytesInFlight = kLanes == 8 ? 1536 : 6144;

constexpr bool is_table(Codes codes) {
  return codes == Codes::kTable || codes == Codes::kSmallTable;
}

// The greatest byte that stands for such a code, where all are small and unsigned; otherwise 0.
constexpr int greatest_small(Codes codes) {
  return codes == Codes::kFourBits     ? 15
         : codes == Codes::kSmallTable ? 31
         : codes == Codes::kSixBits    ? 63
                                       : 0;
}

// What the bytes that a kernel multiplies exceed the signed codes by.
constexpr int offset_of(Codes codes, int byte_offset) {
  return greatest_small(codes)              ? (greatest_small(codes) + 1) / 2
         : codes == Codes::kBytesWithSpills ? 128
                                            : byte_offset;
}

JQ_INLINE U32 high_nibbles(U32 quads) {
#if defined(__ARM_NEON)  // It can shift bytes, and so needs no mask.
  typedef uint8_t AsBytes __attribute__((vector_size(sizeof(U32))));
  return bit_cast<U32>(bit_cast<AsBytes>(quads) >> 4);
#else
  return quads >> 4 & 0x0f0f0f0f;
#endif
}

// Walks down the lines of some columns, which start at a panel's edge or lie within one panel.
template <Codes kCodes>
struct OctetLines {
  // A step takes so many octets and bytes.
  static constexpr int kOctets = kCodes == Codes::kSixBits ? 2 : 1;
  static constexpr int kBytes = kLineBytes * (kCodes == Codes::kSixBits                        ? 3
                                              : kCodes == Codes::kFourBits || is_table(kCodes) ? 1
                                                                                               : 2);
  const uint8_t* first;
  int64_t panel_bytes;
  NibbleTable table;  // Its entries already have their offset.
  U32 low_nibbles = U32{} + 0x0f0f0f0f;

  // The bytes of kLanes columns in one of the step's lines.
  JQ_INLINE U32 load(int vector, int line = 0) const {
    return load_as<U32>(first + vector / kPanelVectors * panel_bytes + line * kLineBytes +
                        vector % kPanelVectors * sizeof(U32));
  }

  // One of the step's quads of each column, as bytes with the offset that `offset_of` gives.
  template <int kByteOffset>
  JQ_INLINE U32 quads(int vector, int quad) const {
    return unpack<kByteOffset>([&](int index) JQ_LAMBDA { return load(vector, index); }, quad);
  }

  // The same, where line(index) gives the columns' bytes in one of the step's lines.
  template <int kByteOffset, class Line>
  JQ_INLINE U32 unpack(Line line, int quad) const {
    if constexpr (kCodes == Codes::kSixBits) {
      if (quad < 3) return line(quad) & 0x3f3f3f3f;
      return (line(0) >> 6 & 0x03030303) | (line(1) >> 4 & 0x0c0c0c0c) |
             (line(2) >> 2 & 0x30303030);
    } else if constexpr (kBytes == kLineBytes) {
      const U32 nibbles = quad ? high_nibbles(line(0)) : line(0) & low_nibbles;
      return is_table(kCodes) ? table.look_up(nibbles) : nibbles;
    } else {
      return line(quad) ^ offset_of(kCodes, kByteOffset) * 0x01010101u;
    }
  }

  // Goes on to the next step. The processor's own prefetcher would stop at each page.
  template <int kVectors>
  JQ_INLINE void advance() {
    constexpr int kPanels = (kVectors + kPanelVectors - 1) / kPanelVectors;
    JQ_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      JQ_UNROLL
      for (int line = 0; line < kBytes; line += kLineBytes)
        prefetch(first + panel * panel_bytes + line, kBytesInFlight / kPanels);
    }
    first += kBytes;
  }

  JQ_INLINE void skip(uint64_t octets) { first += octets / kOctets * kBytes; }
};

// Where a row's codes for one of a step's quads are, from those of its first quad.
template <int kRows>
constexpr int place_of(int row, int quad) {
  return (quad / 2 * kRows + row) * kOctet + quad % 2 * kQuad;
}

// What kernels.cc gathers.
void quantize_rows(const void* const* rows, Type, int64_t depth, const Blocks&, const RowTile&);
void multiply_blocks(const RowTile&, const Blocks&, const WeightStrip&, float* totals);
void add_outliers(const Outlier*, const Blocks&, const WeightStrip&, float* totals);
void finish_rows(const float* totals, int rows, const float* bias, int columns, Type,
                 void* const* results);

}  // namespace jq::JQ_ISA
