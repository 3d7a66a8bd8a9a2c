// LiteRT's softmax of 16-bit codes, along the last axis.
//
// The operands are the codes, the tables' pieces, and three parameters that broadcast to the rows:
// the multiplier and the shift that take a code to a place in a table, and the result's zero point.
#pragma once

#include "runtime/broadcast.h"
#include "runtime/executor.h"

namespace jq {

struct WideSoftmaxPlan {
  const Kernels* kernels;
  Type input, output;
  CodeRange range;
  int64_t rows, size, row_bytes, step;  // A thread takes `step` rows at a time.
  const int32_t* pieces;
  Broadcast codes;
  Parameter parameters[3];
  Job job;

  void run(Executor& executor, const void* data, void* result) const {
    job.run(executor, [&](Claims& claims, uint8_t* scratch) {
      claims.for_each([&](int64_t index) {
        const int64_t first = index * step, count = std::min(rows - first, step);
        int32_t given[3][kTableSize + Broadcast::kOverrun];
        for (int i = 0; i < 3; ++i) parameters[i].gather(first, count, given[i]);
        for (int64_t i = 0; i < count; ++i) {
          kernels->wide_softmax(
              {codes.locate(data, first + i), size, pieces, given[0][i], given[1][i], given[2][i],
               range, static_cast<uint8_t*>(result) + (first + i) * row_bytes,
               reinterpret_cast<int32_t*>(scratch)},
              input, output);
        }
      });
    });
  }
};

inline WideSoftmaxPlan prepare_wide_softmax(const Kernels& kernels, int64_t threads, Spec codes,
                                            Tensor pieces, Tensors parameters, Spec result,
                                            CodeRange range) {
  constexpr int64_t kCyclesPerCode = 3, kCodesPerStep = 4096;
  const Shape shape = result.shape;
  require_elements(result);
  require(codes.type < kInt && result.type < kInt, "the input and the result must be codes");
  require_broadcasts(codes.shape, shape);
  require(shape.count > 0 && codes.shape.back() == shape.back() && shape.back() <= INT32_MAX,
          "a last axis does not fit");
  require(pieces.size() == 2 * kSoftmaxPieces, "the table has the wrong size");
  const Shape rows = shape.first(shape.count - 1);
  WideSoftmaxPlan plan;
  plan.kernels = &kernels, plan.pieces = static_cast<const int32_t*>(pieces.data);
  plan.input = codes.type, plan.output = result.type, plan.range = checked(range, result.type);
  plan.size = shape.back(), plan.rows = result.size() / plan.size;
  plan.row_bytes = plan.size * result.item_size();
  new (&plan.codes) Broadcast(codes, rows);
  for (int i = 0; i < 3; ++i) {
    require_broadcasts(parameters[i].shape, shape);
    require(parameters[i].shape.back() == 1, "a parameter varies along the last axis");
    new (&plan.parameters[i]) Parameter(parameters[i], rows);
  }
  plan.step = std::min<int64_t>(divide_up(kCodesPerStep, plan.size), kTableSize);
  plan.job.count = divide_up(plan.rows, plan.step);
  plan.job.choose_threads(threads, 1.0 * kCyclesPerCode * result.size());
  plan.job.reserve((plan.size + kMaxStep) * sizeof(int32_t));
  return plan;
}

}  // namespace jq
