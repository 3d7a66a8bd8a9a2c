// Covers a block with tiles. The instruction set gives `multiply_tile`, for up to kTileRows rows in
// multiples of kRowStep, and up to kTilePanels panels.
#pragma once

namespace jq::JQ_ISA {

template <int kPanels, int kRows = kTileRows, class... Arguments>
JQ_INLINE void multiply_fewest_rows(int rows, Arguments... arguments) {
  if constexpr (kRows > kRowStep) {
    if (rows <= kRows - kRowStep) {
      return multiply_fewest_rows<kPanels, kRows - kRowStep>(rows, arguments...);
    }
  }
  multiply_tile<kRows, kPanels>(arguments...);
}

template <int kPanels = kTilePanels, class... Arguments>
JQ_INLINE void multiply_smallest_tile(int rows, int panels, Arguments... arguments) {
  if constexpr (kPanels > 1) {
    if (panels < kPanels) return multiply_smallest_tile<kPanels - 1>(rows, panels, arguments...);
  }
  multiply_fewest_rows<kPanels>(rows, arguments...);
}

template <class Block>
JQ_INLINE void multiply_block(const Block& block) {
  const int64_t row_bytes = (block.depth + kChunk - 1) / kChunk * kChunk * kStagedWidth;
  for (int panel = 0; panel < block.panel_count; panel += kTilePanels) {
    for (int row = 0; row < block.rows; row += kTileRows) {
      multiply_smallest_tile(block.rows - row, block.panel_count - panel,
                             block.staged + row * row_bytes,
                             block.panels + panel * block.panel_bytes, block.panel_bytes,
                             block.depth, block.sums + row * kBlockColumns + panel * kPanelColumns);
    }
  }
}

}  // namespace jq::JQ_ISA
