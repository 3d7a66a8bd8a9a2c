// Quantizes floats with parameters that span their extent.
#pragma once

#include <cstring>

#include "runtime/reduction.h"

namespace jq {

// Measures how far the finite floats reach above and below zero.
inline ReductionPlan prepare_extent(const Kernels& kernels, Spec x, Spec above, Spec below) {
  return {kernels.extent(x.type), Combine::kMax, x, {x}, {}, {}, {above, below}};
}

struct QuantizeDynamicPlan {
  // So many elements are measured and then quantized while they are in the L2 cache.
  static constexpr int64_t kCachedSize = 1 << 15;
  // A larger slice would leave the cache anyway, so the threads share it in two passes.
  static constexpr int64_t kMaxSliceSize = 4 * kCachedSize;

  // A constructor spares the clearing of the walks' unused runs, which braces would bring.
  QuantizeDynamicPlan(const Kernels& kernels, Spec x, Tensors chosen, Spec codes,
                      CodeOptions options)
      : kernels(kernels),
        extent(prepare_extent(kernels, x, chosen[0], chosen[1])),
        quantize(kernels.quantize(x.type, codes.type, options.rounding), codes, {x}, chosen,
                 options.range) {}

  const Kernels& kernels;
  bool symmetric;
  ReductionPlan extent;
  Walk quantize;
  // Each of the leading slices has parameter sets of its own. A thread takes `step` at a time.
  int64_t sets, slices = 1, step = 0, workspace_size = 0;
  Job job;

  // The parameters' buffers hold the extent first. Both hold floats until the last step.
  void run(Executor& executor, const void* x, void* codes, void* scale, void* zero_point,
           double* workspace) const {
    float *scales = static_cast<float*>(scale), *zero_points = static_cast<float*>(zero_point);
    const void* chosen[] = {scale, zero_point};
    const auto choose = [&](int64_t begin, int64_t end) {
      kernels.params_for_extent(scales + begin, zero_points + begin, end - begin, quantize.range,
                                symmetric);
    };
    const auto write_codes = [&](int64_t begin, int64_t end) {
      quantize.run(begin, end, {{x}, codes, nullptr, chosen});
    };
    const auto finish = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const auto code = static_cast<int32_t>(zero_points[i]);
        std::memcpy(zero_points + i, &code, sizeof code);
      }
    };
    if (step == 0) {
      extent.run(executor, {{x}, nullptr}, scale, zero_point, workspace);
      parallel_for_ranges(executor, sets, choose);
      parallel_for_ranges(executor, quantize.size, write_codes);
      return finish(0, sets);
    }
    const int64_t slice_size = quantize.size / slices, slice_sets = sets / slices;
    job.run(executor, [&](Claims& claims, uint8_t* scratch) {
      claims.for_each([&](int64_t index) {
        const int64_t first = index * step, last = std::min(slices, first + step);
        const int64_t set = first * slice_sets, count = (last - first) * slice_sets;
        double* maxima = reinterpret_cast<double*>(scratch);
        std::fill_n(maxima, 2 * count, 0.0);
        const PartialTotal shares[] = {{Combine::kMax, set, maxima},
                                       {Combine::kMax, set, maxima + count}};
        extent.walk.run(first * slice_size, last * slice_size, {{x}, nullptr, shares});
        std::copy_n(maxima, count, scales + set);
        std::copy_n(maxima + count, count, zero_points + set);
        choose(set, set + count);
        write_codes(first * slice_size, last * slice_size);
        finish(set, set + count);
      });
    });
  }
};

inline QuantizeDynamicPlan prepare_quantize_dynamic(const Kernels& kernels, int64_t threads, Spec x,
                                                    Spec codes, Spec scale, Spec zero_point,
                                                    CodeOptions options, bool symmetric) {
  require(codes.shape == x.shape && scale.shape == zero_point.shape,
          "the results' shapes do not match");
  require_type(zero_point, kInt, "zero_point");
  const Tensor unknown[] = {{scale, nullptr}, {scale, nullptr}};
  QuantizeDynamicPlan plan(kernels, x, {unknown, 2}, codes, options);
  plan.symmetric = symmetric, plan.sets = scale.size();
  for (size_t axis = 0; axis < x.shape.count && scale.shape[axis] == x.shape[axis]; ++axis) {
    plan.slices *= x.shape[axis];
  }
  if (const int64_t size = x.size(); size == 0 || size / plan.slices > plan.kMaxSliceSize) {
    plan.workspace_size = plan.extent.workspace_size;
  } else {
    plan.step = std::min(plan.slices, divide_up(plan.kCachedSize, size / plan.slices));
    plan.job = {divide_up(plan.slices, plan.step),
                std::clamp<int64_t>(size / kMinRangeSize, 1, threads)};
    plan.job.reserve(2 * plan.step * (plan.sets / plan.slices) * sizeof(double));
  }
  return plan;
}

}  // namespace jq
