// Runs an operation of kernels/operation.h that has kCount parameters.
#pragma once

#include "cuda/walk.cuh"

namespace jq::cuda {

// Also gives the input's offset.
template <class Op, int kCount>
JQ_INLINE Op prepare_at(const Layout& layout, int64_t index, int64_t& offset) {
  int64_t offsets[1 + kCount];
  locate(layout, index, offsets);
  int32_t words[kCount];
  JQ_UNROLL
  for (int i = 0; i < kCount; ++i) words[i] = layout.parameters[i][offsets[1 + i]];
  offset = offsets[0];
  return Op::prepare({words, 1}, layout.range);
}

// For any layout and any parameters.
template <class Op, int kCount, class In, class Out>
__device__ __noinline__ void map_element(const Layout& layout, int64_t index) {
  int64_t offset;
  const Op op = prepare_at<Op, kCount>(layout, index, offset);
  const auto x = widen(static_cast<const In*>(layout.input)[offset]);
  static_cast<Out*>(layout.output)[index] = narrow<Out>(op(x, {layout.range, op.unusual() != 0}));
}

template <class Op, int kCount, class In, class Out>
__global__ void map_elements(const __grid_constant__ Layout layout, int64_t first) {
  const int64_t index = first + int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < layout.size) map_element<Op, kCount, In, Out>(layout, index);
}

template <class Op, int kCount, class In, class Out, int kWidth, int kSets>
__global__ void __launch_bounds__(kThreads)
    map_vectors(const __grid_constant__ Layout layout, const Tiling tiling) {
  const Tiling::Column column = tiling.column();
  if (column.first >= column.end) return;
  Op ops[kSets];
  int32_t unusual = 0;
  JQ_UNROLL
  for (int i = 0; i < kSets; ++i) {
    int64_t offset;
    ops[i] = prepare_at<Op, kCount>(layout, column.first * kWidth + i, offset);
    unusual |= ops[i].unusual();
  }
  if (unusual) {
    for (int64_t vector = column.first; vector < column.end; vector += tiling.width) {
#pragma unroll 1
      for (int i = 0; i < kWidth; ++i)
        map_element<Op, kCount, In, Out>(layout, vector * kWidth + i);
    }
    return;
  }
  for_each_vector(static_cast<const Vector<In, kWidth>*>(layout.input), column.first, column.end,
                  tiling.width, [&](int64_t index, const Vector<In, kWidth>& x) {
                    Vector<Out, kWidth> y;
                    JQ_UNROLL
                    for (int i = 0; i < kWidth; ++i) {
                      y.element[i] =
                          narrow<Out>(ops[i % kSets](widen(x.element[i]), {layout.range, false}));
                    }
                    static_cast<Vector<Out, kWidth>*>(layout.output)[index] = y;
                  });
}

// Only the default roundings are worth the time that the vector kernels take to compile.
template <class Op, int kCount, class In, class Out, Rounding kRounding = Rounding::kHalfEven>
void map(const Call& call) {
  const Layout& layout = call.layout;
  Tiling tiling = {};
  if constexpr (kRounding == Rounding::kHalfEven || kRounding == Rounding::kDouble) {
    constexpr int kWide = 16 / std::max(sizeof(In), sizeof(Out)), kNarrow = std::min(kWide, 8);
    tiling = make_tiling(layout, {kWide, kNarrow});
    const auto kernel = tiling.per_lane ? map_vectors<Op, kCount, In, Out, kNarrow, kNarrow>
                                        : map_vectors<Op, kCount, In, Out, kWide, 1>;
    if (tiling.covered > 0)
      kernel<<<blocks_for(tiling.threads), kThreads, 0, call.stream>>>(layout, tiling);
  }
  if (const int64_t left = layout.size - tiling.covered; left > 0) {
    map_elements<Op, kCount, In, Out>
        <<<blocks_for(left), kThreads, 0, call.stream>>>(layout, tiling.covered);
  }
}

}  // namespace jq::cuda
