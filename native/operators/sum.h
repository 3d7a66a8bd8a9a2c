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
    if (matrices * strips < executor.threads() && cost >= 2 * kMinRangeSize) {
      return run_in_parts(executor, codes, static_cast<int32_t*>(sums), divide_up(cost, rows));
    }
    parallel_for_ranges(executor, matrices * strips, cost, [&](int64_t begin, int64_t end) {
      for (; begin < end; ++begin) {
        const Strip strip = strip_at(begin);
        add(codes, strip, 0, rows, static_cast<int32_t*>(sums) + strip.first_sum);
      }
    });
  }

  struct Strip {
    int64_t first_code, first_sum, columns;
  };
  // The last strip takes what is left over, so that none is narrower than a panel.
  Strip strip_at(int64_t index) const {
    const int64_t matrix = strips == 1 ? index : index / strips, strip = index - matrix * strips;
    const int64_t column = strip * kTableSize;
    return {matrix * rows * width + column, matrix * width + column,
            strip + 1 == strips ? width - column : kTableSize};
  }
  void add(const void* codes, Strip strip, int64_t begin, int64_t end, int32_t* sums) const {
    kernel(static_cast<const uint8_t*>(codes) + strip.first_code + begin * width, is_signed,
           end - begin, width, strip.columns, sums);
  }
  // With fewer strips than threads, they share the rows of each.
  void run_in_parts(Executor& executor, const void* codes, int32_t* sums, int64_t row_cost) const {
    std::fill_n(sums, matrices * width, 0);
    for (int64_t index = 0; index < matrices * strips; ++index) {
      const Strip strip = strip_at(index);
      parallel_for_ranges(executor, rows, row_cost, [&](int64_t begin, int64_t end) {
        int32_t part[2 * kTableSize];
        add(codes, strip, begin, end, part);
        for (int64_t i = 0; i < strip.columns; ++i) {
          __atomic_fetch_add(sums + strip.first_sum + i, part[i], __ATOMIC_RELAXED);
        }
      });
    }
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
