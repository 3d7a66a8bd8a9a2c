// The weights of a strip of columns, as quad panels.
#pragma once

#include <cstring>

#include "operators/product.h"

namespace jq {

// Finds a cell's columns in one matrix of bytes. If that is not in panels, they are packed into
// `scratch`, and unsigned codes then have 128 taken off.
inline PanelStrip panels_of(const ProductPlan& plan, const uint8_t* weights, const Cell& cell,
                            uint8_t* scratch) {
  const int64_t group = cell.matrix % plan.groups;
  if (plan.format == WeightFormat::kQuadPanels) {
    const int64_t panel =
        group * divide_up(plan.group_columns, kPanelColumns) + cell.first_column / kPanelColumns;
    return {reinterpret_cast<const int8_t*>(weights) + panel * plan.panel_bytes, plan.panel_bytes,
            cell.columns, plan.depth};
  }
  auto* const packed = reinterpret_cast<int8_t*>(scratch);
  const uint8_t flip = plan.weights_are_signed ? 0 : 128;
  plan.kernels->pack_panels({weights + group * plan.group_columns + cell.first_column, plan.depth,
                             cell.columns, plan.columns, flip, nullptr},
                            packed, plan.panel_bytes);
  return {packed, plan.panel_bytes, cell.columns, plan.depth};
}

// Copies the last line of each panel, which has the sums of its columns.
inline void copy_column_sums(const PanelStrip& strip, int32_t* sums) {
  for (int64_t column = 0; column < strip.columns; column += kPanelColumns) {
    const int8_t* end = strip.panels + (column / kPanelColumns + 1) * strip.panel_bytes;
    std::memcpy(sums + column, end - kLineBytes, kLineBytes);
  }
}

}  // namespace jq
