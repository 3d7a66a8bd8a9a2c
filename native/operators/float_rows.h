// Normalization and masked softmax along the last axis: from codes to codes, by way of floats.
//
// The operands are the codes, their scale and zero point, those of the result, and then the
// kernel's vectors. The parameters broadcast to the rows, and the others have whole rows.
#pragma once

#include <optional>

#include "runtime/broadcast.h"
#include "runtime/executor.h"

namespace jq {

struct FloatRowsPlan {
  static constexpr size_t kFirstVector = 5;

  const Kernels* kernels;
  std::optional<Normalization> normalization;  // Without one, it is a softmax.
  Type input, output;
  CodeRange range;
  int64_t rows, size, row_bytes, step;  // A thread takes `step` rows at a time.
  size_t count;
  Broadcast operands[kFirstVector + 2];
  Job job;

  void run(Executor& executor, const void* const* data, void* result) const {
    job.run(executor, [&](Claims& claims, uint8_t* scratch) {
      claims.for_each([&](int64_t index) {
        const int64_t first = index * step, end = std::min(rows, first + step);
        float reals[3][kTableSize + Broadcast::kOverrun];
        int32_t zero_points[kTableSize + Broadcast::kOverrun];
        void* const parameters[] = {reals[0], zero_points, reals[1], reals[2]};
        for (int i = 0; i < 4; ++i)
          operands[i + 1].gather(data[i + 1], first, end - first, parameters[i]);
        for (int64_t row = first, i = 0; row < end; ++row, ++i) {
          FloatRow one = {operands[0].locate(data[0], row),
                          size,
                          {},
                          reals[0][i],
                          zero_points[i],
                          reals[1][i],
                          reals[2][i],
                          range,
                          static_cast<uint8_t*>(result) + row * row_bytes,
                          scratch};
          for (size_t at = kFirstVector; at < count; ++at) {
            one.vectors[at - kFirstVector] =
                reinterpret_cast<const float*>(operands[at].locate(data[at], row));
          }
          normalization ? kernels->normalize(one, input, output, *normalization)
                        : kernels->masked_softmax(one, input, output);
        }
      });
    });
  }
};

inline FloatRowsPlan prepare_float_rows(const Kernels& kernels, int64_t threads, Tensors in,
                                        Spec result, CodeRange range,
                                        std::optional<Normalization> normalization) {
  constexpr int64_t kCyclesPerCode = 2, kCodesPerStep = 4096;
  const Shape shape = result.shape;
  require_elements(result);
  require(shape.count > 0 && in.begin()->type < kInt && result.type < kInt,
          "the input and the result must be rows of codes");
  FloatRowsPlan plan;
  plan.kernels = &kernels, plan.normalization = normalization, plan.count = in.count;
  plan.input = in[0].type, plan.output = result.type, plan.range = checked(range, result.type);
  plan.size = shape.back(), plan.rows = result.size() / plan.size;
  plan.row_bytes = plan.size * result.item_size();
  for (size_t i = 0; i < in.count; ++i) {
    const bool is_vector = i >= FloatRowsPlan::kFirstVector;
    require_broadcasts(in[i].shape, shape);
    require(in[i].shape.back() == (i == 0 || is_vector ? plan.size : 1),
            "a last axis does not fit");
    new (&plan.operands[i]) Broadcast(in[i], shape.first(shape.count - 1));
  }
  plan.step = std::min<int64_t>(divide_up(kCodesPerStep, plan.size), kTableSize);
  plan.job.count = divide_up(plan.rows, plan.step);
  plan.job.choose_threads(threads, 1.0 * kCyclesPerCode * result.size());
  plan.job.reserve((plan.size + kMaxStep) * sizeof(float));
  return plan;
}

}  // namespace jq
