// Lays out quad panels as a fused product reads them; see ProductRows.
#pragma once

#include "fused.h"

namespace jq::JQ_ISA {

template <int kBlockWidth>
void pack_blocks(const PanelStrip& shared, uint8_t* packed, int64_t block_bytes) {
  constexpr int64_t kVectorBytes = kLanes * kStepDepth * sizeof(StepWeight);
  const PanelStrip strip = shared;  // a copy, which stores of bytes cannot alias
  const int64_t octets = (strip.depth + kDepthMultiple - 1) / kDepthMultiple;
  for (int64_t first = 0; first < strip.columns; first += kBlockWidth, packed += block_bytes) {
    const int64_t left = strip.columns - first;
    const int vectors = ((left < kBlockWidth ? left : kBlockWidth) + kLanes - 1) / kLanes;
    const int64_t step_bytes = vectors * kVectorBytes;
    const int64_t octet_bytes = kDepthMultiple / kStepDepth * step_bytes;
    for (int i = 0; i < vectors; ++i) {
      const int64_t column = first + i * kLanes;
      const int8_t* from = strip.panels + column / kPanelColumns * strip.panel_bytes +
                           column % kPanelColumns * kQuad;
      for (int64_t octet = 0; octet < octets; ++octet, from += 2 * kLineBytes) {
        store_steps(load_as<I32>(from), load_as<I32>(from + kLineBytes),
                    packed + octet * octet_bytes + i * kVectorBytes, step_bytes);
      }
    }
    __builtin_memset(packed + octets * octet_bytes, 0, block_bytes - octets * octet_bytes);
  }
}

}  // namespace jq::JQ_ISA
