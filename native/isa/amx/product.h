// Products (see portable/product.h) for AMX. Sixteen lines of a panel are one of its tiles as they
// lie. Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
//
// It is written in assembly because GCC's intrinsics do not declare the memory that they touch.
#pragma once

#include "isa/x86/vnni.h"

namespace jq::JQ_ISA {

constexpr int kUnitRows = 16, kUnitBytes = kUnitRows * kChunk;
constexpr int kTileRows = 2 * kUnitRows;
constexpr int kProductsPerCycle = 512;

JQ_INLINE void stage_chunk(const uint8_t* codes, uint8_t flip, uint8_t* tile, int row) {
  stage_codes(codes, flip, tile + row * kChunk);
}

struct alignas(64) UnitShapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

template <int kUnit>
JQ_INLINE void load_unit(const void* from) {
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(64L), "i"(kUnit) : "memory");
}

template <int kRow, int kPanel>
struct SumUnit {
  static constexpr int kUnit = 2 * kRow + kPanel;

  static JQ_INLINE void clear() { __asm__ volatile("tilezero %%tmm%c0" ::"i"(kUnit)); }
  static JQ_INLINE void add_dots() {
    __asm__ volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kUnit), "i"(4 + kRow),
                     "i"(6 + kPanel));
  }
  static JQ_INLINE void store(int32_t* sums) {
    sums += kRow * kUnitRows * kBlockColumns + kPanel * kPanelColumns;
    __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(sums),
                     "r"(kBlockColumns * sizeof *sums), "i"(kUnit)
                     : "memory");
  }
};

template <bool kTall, bool kWide>
JQ_INLINE void add_chunk(const uint8_t* staged, const int8_t* panels, int64_t panel_bytes) {
  load_unit<4>(staged);
  load_unit<6>(panels);
  SumUnit<0, 0>::add_dots();
  if constexpr (kWide) load_unit<7>(panels + panel_bytes), SumUnit<0, 1>::add_dots();
  if constexpr (kTall) load_unit<5>(staged + kUnitBytes), SumUnit<1, 0>::add_dots();
  if constexpr (kTall && kWide) SumUnit<1, 1>::add_dots();
}

template <bool kTall, bool kWide>
void multiply_tile(const uint8_t* staged, const int8_t* panels, int64_t panel_bytes, int64_t depth,
                   const int8_t* ends, int32_t* sums) {
  const auto for_each_unit = [](auto visit) JQ_LAMBDA {
    visit(SumUnit<0, 0>{});
    if constexpr (kWide) visit(SumUnit<0, 1>{});
    if constexpr (kTall) visit(SumUnit<1, 0>{});
    if constexpr (kTall && kWide) visit(SumUnit<1, 1>{});
  };
  for_each_unit([](auto unit) JQ_LAMBDA { unit.clear(); });
  for (; depth >= kChunk; depth -= kChunk, staged += 2 * kUnitBytes, panels += kUnitBytes) {
    add_chunk<kTall, kWide>(staged, panels, panel_bytes);
  }
  if (depth > 0) add_chunk<kTall, kWide>(staged, ends, kUnitBytes);
  for_each_unit([=](auto unit) JQ_LAMBDA { unit.store(sums); });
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
  static constexpr UnitShapes kShapes;
  __asm__ volatile("ldtilecfg %0" ::"m"(kShapes));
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
  __asm__ volatile("tilerelease");
}

}  // namespace jq::JQ_ISA
