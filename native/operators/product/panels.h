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

inline int64_t padded_panels_size(int64_t columns, int64_t depth) {
  return round_up(columns, kPanelColumns) * round_up(depth, kDepthMultiple);
}

// Copies a strip's weights to `memory`, and pads every `run_depth` weights of a column with zeros
// to a length of `padded_run`. The sums of the columns are not copied.
inline PanelStrip pad_runs(const PanelStrip strip, int64_t run_depth, int64_t padded_run,
                           uint8_t* memory) {
  const int64_t runs = strip.depth / run_depth, depth = runs * padded_run;
  const int64_t panel_bytes = padded_panels_size(kPanelColumns, depth);
  std::memset(memory, 0, padded_panels_size(strip.columns, depth));
  const auto place = [](uint64_t at) { return at / kQuad * kLineBytes + at % kQuad; };
  for (int64_t panel = 0; panel * kPanelColumns < strip.columns; ++panel) {
    for (int64_t run = 0; run < runs; ++run) {
      for (int64_t at = 0; at < run_depth; ++at) {
        const int8_t* from = strip.panels + panel * strip.panel_bytes + place(run * run_depth + at);
        uint8_t* to = memory + panel * panel_bytes + place(run * padded_run + at);
        for (int column = 0; column < kPanelColumns; ++column)
          to[column * kQuad] = from[column * kQuad];
      }
    }
  }
  return {reinterpret_cast<const int8_t*>(memory), panel_bytes, strip.columns, depth};
}

}  // namespace jq
