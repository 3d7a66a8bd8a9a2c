// Softmax and log-softmax along the last axis, from tables of integer exponentials.
#pragma once

#include "runtime/broadcast.h"
#include "runtime/executor.h"

namespace jq {

struct SoftmaxPlan {
  SoftmaxKernel kernel;
  CodeRange range;
  bool is_signed;
  int64_t rows, size, row_bytes, most_rows;  // The kernel takes rows that share a table.
  Parameter tables, parameters[3];

  void run(Executor& executor, const void* codes, void* result) const {
    // In cheap elements, a code takes a pass for each step, and a row takes a division.
    constexpr int64_t kCodeCost = 4, kRowCost = 64;
    parallel_for_ranges(executor, rows, kCodeCost * size + kRowCost, [&](int64_t row, int64_t end) {
      float given[3][kTableSize + Broadcast::kOverrun];
      for (int64_t count; row < end; row += count) {
        count = std::min(most_rows, end - row);
        for (int i = 0; i < 3; ++i) parameters[i].gather(row, count, given[i]);
        kernel({static_cast<const uint8_t*>(codes) + row * size, count, size, is_signed,
                reinterpret_cast<const int32_t*>(tables.locate(tables.data, row)), given[0],
                given[1], given[2], range, static_cast<uint8_t*>(result) + row * row_bytes});
      }
    });
  }
};

inline SoftmaxPlan prepare_softmax(const Kernels& kernels, Spec codes, Tensor tables,
                                   Tensors parameters, Spec result, CodeOptions options,
                                   bool logarithm) {
  const Shape shape = result.shape;
  require(codes.shape == shape, "the codes must have the result's shape");
  require_elements(result);
  require_tables(tables.shape, shape);
  const auto* entries = static_cast<const int32_t*>(tables.data);
  require(*std::min_element(entries, entries + tables.size()) >= 0, "an exponential is negative");
  const Shape rows = shape.first(shape.count - 1);
  SoftmaxPlan plan;
  plan.kernel = required(kernels.softmax(result.type, options.rounding, logarithm));
  plan.range = checked(options.range, result.type), plan.is_signed = is_signed_byte(codes);
  plan.size = shape.back(), plan.rows = result.size() / plan.size;
  plan.row_bytes = plan.size * result.item_size();
  plan.most_rows = tables.size() == kByteValues ? kTableSize : 1;
  new (&plan.tables) Parameter(tables, rows);
  for (int i = 0; i < 3; ++i) {
    require_broadcasts(parameters[i].shape, shape);
    require(parameters[i].shape.back() == 1, "a parameter varies along the last axis");
    new (&plan.parameters[i]) Parameter(parameters[i], rows);
  }
  return plan;
}

}  // namespace jq
