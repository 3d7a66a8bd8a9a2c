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
  const auto map_column = [&](bool is_unusual) {
    for_each_vector(static_cast<const Vector<In, kWidth>*>(layout.input), column.first, column.end,
                    tiling.width, [&](int64_t index, const Vector<In, kWidth>& x) {
                      Vector<Out, kWidth> y;
                      JQ_UNROLL
                      for (int i = 0; i < kWidth; ++i) {
                        y.element[i] = narrow<Out>(
                            ops[i % kSets](widen(x.element[i]), {layout.range, is_unusual}));
                      }
                      static_cast<Vector<Out, kWidth>*>(layout.output)[index] = y;
                    });
  };
  if (!unusual) return map_column(false);
  // Multipliers from one half up are unusual, but not rare.
  if constexpr (std::is_same_v<Op, Requantizer<Rounding::kDouble>> && sizeof(Out) == 1) {
    return map_column(true);
  } else {
    for (int64_t vector = column.first; vector < column.end; vector += tiling.width) {
#pragma unroll 1
      for (int i = 0; i < kWidth; ++i)
        map_element<Op, kCount, In, Out>(layout, vector * kWidth + i);
    }
  }
}

// From bytes to bytes with one set of parameters. Each thread makes one entry of a table.
template <class Op, int kCount, class In>
__global__ void __launch_bounds__(kThreads)
    map_by_table(const __grid_constant__ Layout layout, const Tiling tiling) {
  static_assert(kThreads == 256);
  __shared__ uint8_t table[kThreads];
  int64_t offset;
  const Op op = prepare_at<Op, kCount>(layout, 0, offset);
  table[threadIdx.x] = op(widen(static_cast<In>(threadIdx.x)), {layout.range, op.unusual() != 0});
  __syncthreads();
  const Tiling::Column column = tiling.column();
  using Words = Vector<uint32_t, 4>;
  for_each_vector(static_cast<const Words*>(layout.input), column.first, column.end, tiling.width,
                  [&](int64_t index, Words words) {
                    JQ_UNROLL
                    for (uint32_t& word : words.element) {
                      word = table[word & 255] | table[word >> 8 & 255] << 8 |
                             table[word >> 16 & 255] << 16 | uint32_t{table[word >> 24]} << 24;
                    }
                    static_cast<Words*>(layout.output)[index] = words;
                  });
}

// Only the default roundings are worth the time that the vector kernels take to compile.
template <class Op, int kCount, class In, class Out, Rounding kRounding = Rounding::kHalfEven>
void map(const Call& call) {
  const Layout& layout = call.layout;
  Tiling tiling = {};
  constexpr int kWide = 16 / std::max(sizeof(In), sizeof(Out));
  [[maybe_unused]] constexpr int kNarrow = std::min(kWide, 8);
  if (kWide == 16 && layout.rank == 1 && !parameters_vary(layout, 0)) {
    if constexpr (kWide == 16) {
      tiling = make_tiling(layout, {kWide, kNarrow});
      if (tiling.covered > 0) {
        map_by_table<Op, kCount, In>
            <<<blocks_for(tiling.threads), kThreads, 0, call.stream>>>(layout, tiling);
      }
    }
  } else if constexpr (kRounding == Rounding::kHalfEven || kRounding == Rounding::kDouble) {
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
