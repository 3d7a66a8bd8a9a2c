// Sums bytes into int32. The result has size 1 on the summed axes, which must be neighbours.
#pragma once

#include "runtime/executor.h"

namespace jq {

// The sum of at most this many bytes is sure to fit in an int32.
constexpr int64_t kMaxSummands = 1 << 23;

// The codes are matrices whose rows are summed, a strip of columns at a time.
struct SumPlan {
  decltype(Kernels::sum_columns) kernel;
  bool is_signed;
  int64_t matrices = 1, rows = 1, width = 1, strips = 1;

  void run(Executor& executor, const void* codes, void* sums) const {
    constexpr int64_t kCodesPerElement = 2;  // Adding a byte is half the work of a cheap element.
    const int64_t cost = rows * width / strips / kCodesPerElement;
    parallel_for_ranges(executor, matrices * strips, cost, [&](int64_t begin, int64_t end) {
      for (int64_t matrix = begin / strips, strip = begin % strips; begin < end; ++begin) {
        // The last strip takes what is left over, so that none is narrower than a panel.
        const int64_t column = strip * kTableSize;
        const bool is_last = ++strip == strips;
        kernel(static_cast<const uint8_t*>(codes) + matrix * rows * width + column, is_signed, rows,
               width, is_last ? width - column : kTableSize,
               static_cast<int32_t*>(sums) + matrix * width + column);
        if (is_last) strip = 0, ++matrix;
      }
    });
  }
};

inline SumPlan prepare_sum(const Kernels& kernels, Spec codes, Spec sums) {
  SumPlan plan = {kernels.sum_columns, is_signed_byte(codes)};
  require_type(sums, kInt, "the result");
  require_broadcasts(sums.shape, codes.shape);
  require_elements(sums);
  for (size_t axis = 0; axis < codes.shape.count; ++axis) {
    const bool is_summed = sums.shape[axis] != codes.shape[axis];
    require(!is_summed || plan.width == 1, "the summed axes are not neighbours");
    (is_summed ? plan.rows : plan.rows == 1 ? plan.matrices : plan.width) *= codes.shape[axis];
  }
  require(plan.rows > 0 && plan.rows <= kMaxSummands, "too few or too many elements are summed");
  plan.strips = std::max<int64_t>(1, plan.width / kTableSize);
  return plan;
}

}  // namespace jq
