// Runs an operation of kernels/operation.h that has kCount parameters.
#pragma once

#include "cuda/tables.cuh"

namespace jq::cuda {

// For any layout and any parameters.
template <class Op, int kCount, class In, class Out>
__device__ __noinline__ void map_element(const Layout& layout, int64_t index) {
  int64_t offset;
  const Op op = prepare_at<Op, kCount>(layout, index, offset);
  const auto x = widen(static_cast<const In*>(layout.input)[offset]);
  static_cast<Out*>(layout.output)[index] =
      narrow<Out>(op(x, {layout.range, op.needs_general() != 0}));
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
  ColumnReader<Vector<In, kWidth>> reader(layout.input, column, tiling.width);
  int32_t words[kSets][kCount];
  int64_t offsets[1 + kCount];
  JQ_UNROLL
  for (int set = 0; set < kSets; ++set) {
    const bool may_start_row = set == 0 || layout.sizes[0] % kSets != 0;
    if (may_start_row) locate(layout, column.first * kWidth + set, offsets);
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      words[set][i] = layout.parameters[i][offsets[1 + i]];
      offsets[1 + i] += layout.strides[1 + i][0];
    }
  }
  Op ops[kSets];
  int32_t general = 0;
  JQ_UNROLL
  for (int set = 0; set < kSets; ++set) {
    ops[set] = Op::prepare({words[set], 1}, layout.range);
    general |= ops[set].needs_general();
  }
  const auto map_column = [&](bool is_general) {
    reader.for_each([&](int64_t index, const Vector<In, kWidth>& x) {
      Vector<Out, kWidth> y;
      JQ_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        y.element[i] = narrow<Out>(ops[i % kSets](widen(x.element[i]), {layout.range, is_general}));
      }
      static_cast<Vector<Out, kWidth>*>(layout.output)[index] = y;
    });
  };
  if (!general) return map_column(false);
  // Multipliers from one half up need the general arithmetic, and are not rare.
  if constexpr (std::is_same_v<Op, Requantizer<Rounding::kDouble>> && sizeof(Out) == 1) {
    return map_column(true);
  } else {
    for (int64_t vector = column.first; vector < column.end; vector += tiling.width) {
      JQ_ROLLED
      for (int i = 0; i < kWidth; ++i)
        map_element<Op, kCount, In, Out>(layout, vector * kWidth + i);
    }
  }
}

// Returns how many elements it took.
template <class Op, int kCount, class In, class Out>
int64_t map_by_vectors(const Call& call) {
  constexpr int kWide = 16 / std::max(sizeof(In), sizeof(Out));
  // Memory takes many writes best from threads that are soon done.
  constexpr bool kWritesMuch = sizeof(Out) == 4;
  const Tiling tiling =
      make_tiling(call.layout, {kWide, kWritesMuch ? 4 : 8}, {4, kWritesMuch ? 4 : 32});
  const auto kernel = tiling.per_lane ? map_vectors<Op, kCount, In, Out, 4, 4>
                                      : map_vectors<Op, kCount, In, Out, kWide, 1>;
  if (tiling.covered > 0)
    kernel<<<blocks_for(tiling.threads), kThreads, 0, call.stream>>>(call.layout, tiling);
  return tiling.covered;
}

template <class Op, int kCount, class In, class Out, Rounding kRounding = Rounding::kHalfEven>
void map(const Call& call) {
  int64_t done = 0;
  if constexpr (sizeof(In) == 1 && sizeof(Out) == 1) done = map_by_tables<Op, kCount, In>(call);
  // Only the default roundings are worth the time that the vector kernels take to compile.
  if constexpr (kRounding == Rounding::kHalfEven || kRounding == Rounding::kDouble) {
    if (done == 0) done = map_by_vectors<Op, kCount, In, Out>(call);
  }
  if (const int64_t left = call.layout.size - done; left > 0) {
    map_elements<Op, kCount, In, Out>
        <<<blocks_for(left), kThreads, 0, call.stream>>>(call.layout, done);
  }
}

}  // namespace jq::cuda
