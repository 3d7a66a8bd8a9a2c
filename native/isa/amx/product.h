// Products (see portable/product.h) for AMX. Sixteen lines of a panel are one of its units as they
// lie.
#pragma once

#include "isa/amx/units.h"

namespace jq::JQ_ISA {

constexpr int kTileRows = 2 * kUnitRows;
constexpr int kProductsPerCycle = 512;

JQ_INLINE void stage_chunk(const uint8_t* codes, uint8_t flip, uint8_t* tile, int row) {
  stage_codes(codes, flip, tile + row * kChunk);
}

template <bool kTall, bool kWide>
void multiply_tile(const uint8_t* staged, const int8_t* panels, int64_t panel_bytes, int64_t depth,
                   const int8_t* ends, int32_t* sums) {
  using Tile = UnitTile<kTall, kWide>;
  Tile::clear();
  for (; depth >= kChunk; depth -= kChunk, staged += 2 * kUnitBytes, panels += kUnitBytes) {
    Tile::add_chunk(staged, kChunk, panels, kLineBytes, panel_bytes);
  }
  if (depth > 0) Tile::add_chunk(staged, kChunk, ends, kLineBytes, kUnitBytes);
  Tile::store(sums, kBlockColumns);
}

JQ_INLINE void multiply_block(const BlockProduct& block) {
  // The last lines of each panel, padded with zeros to a whole unit.
  alignas(64) int8_t ends[kBlockColumns / kPanelColumns * kUnitBytes];
  const int64_t chunks = block.depth / kChunk, rest = block.depth % kChunk;
  for (int panel = 0; rest > 0 && panel < block.panel_count; ++panel) {
    const int8_t* from = block.panels + panel * block.panel_bytes + chunks * kUnitBytes;
    for (int line = 0; line < kUnitRows; ++line) {
      store_as(ends + panel * kUnitBytes + line * kLineBytes,
               line * kQuad < rest ? load_as<I32>(from + line * kLineBytes) : splat(0));
    }
  }
  configure_units();
  const int64_t row_bytes = (chunks + (rest > 0)) * kChunk;
  for (int panel = 0; panel < block.panel_count; panel += 2) {
    for (int row = 0; row < block.rows; row += kTileRows) {
      const bool tall = block.rows - row > kUnitRows, wide = block.panel_count - panel > 1;
      const auto tile = tall   ? wide ? multiply_tile<true, true> : multiply_tile<true, false>
                        : wide ? multiply_tile<false, true>
                               : multiply_tile<false, false>;
      tile(block.staged + row * row_bytes, block.panels + panel * block.panel_bytes,
           block.panel_bytes, block.depth, ends + panel * kUnitBytes,
           block.sums + row * kBlockColumns + panel * kPanelColumns);
    }
  }
  release_units();
}

}  // namespace jq::JQ_ISA
