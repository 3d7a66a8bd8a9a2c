#include "product.h"

namespace jq::JQ_ISA {

extern constexpr ProductKernels kProductKernels = [] {
  ProductKernels table{};
  table.tile_rows = kTileRows;
  table.staged_width = kStagedWidth;
  table.signed_rows = kSignedRows;
  table.products_per_cycle = kProductsPerCycle;
  table.stage_rows = stage_rows;
  table.split_rows = split_rows;
  table.multiply = multiply;
  table.stage_whole_rows = kStagedWidth == 2 ? stage_whole_rows : nullptr;
  table.multiply_whole_rows = kStagedWidth == 2 ? multiply_whole_rows : nullptr;
  table.multiply_unpacked = multiply_unpacked;
  table.sum_rows = sum_rows;
  table.pack_panels = pack_panels;
  table.correct = correct;
  table.depthwise = depthwise;
  return table;
}();

}  // namespace jq::JQ_ISA
