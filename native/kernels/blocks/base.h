// What every instruction set's blocks.h starts from.
#pragma once

#include "kernels/blocks/api.h"
#include "kernels/product/base.h"

namespace jq::JQ_ISA {

// About so many bytes of weights must be on their way to use the memory's bandwidth. The processors
// that have only AVX2 track fewer misses, and are slower with more.
constexpr int kBytesInFlight = kLanes == 8 ? 1536 : 6144;

// Walks down the lines of some columns, which start at a panel's edge or lie within one panel.
template <int kBits>
struct OctetLines {
  static constexpr int kBytes = kLineBytes * kBits / 4;
  const uint8_t* first;
  int64_t panel_bytes;

  // The bytes of kLanes columns in one of the octet's lines.
  JQ_INLINE U32 load(int vector, int line = 0) const {
    return load_as<U32>(first + vector / kPanelVectors * panel_bytes + line * kLineBytes +
                        vector % kPanelVectors * sizeof(U32));
  }

  // The first or the second quad of each column, as bytes. Those of 4-bit codes have 8 added.
  template <int kByteOffset>
  JQ_INLINE U32 quads(int vector, int half) const {
    if constexpr (kBits == 4) return load(vector) >> 4 * half & 0x0f0f0f0f;
    return load(vector, half) ^ kByteOffset * 0x01010101u;
  }

  // Goes on to the next octet. The processor's own prefetcher would stop at each page.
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
};

// What kernels.cc gathers.
void quantize_rows(const void* const* rows, Type, int64_t depth, const Blocks&, const RowTile&);
void multiply_blocks(const RowTile&, const Blocks&, const WeightStrip&, float* totals);
void add_outliers(const Outlier*, const Blocks&, const WeightStrip&, float* totals);
void finish_rows(const float* totals, int rows, const float* bias, int columns, Type,
                 void* const* results);

}  // namespace jq::JQ_ISA
