// The extent of data, and quantization with parameters chosen from it.
#include "cuda/elementwise.cuh"

namespace jq::cuda {
namespace {

// The bits of floats that are not negative have the order of integers.
struct Extent {
  float above = 0, below = 0;

  JQ_INLINE void add(float x) {
    if (fabsf(x) <= __FLT_MAX__) above = fmaxf(above, x), below = fmaxf(below, -x);
  }
  // Among `lanes` neighbours in a warp, a power of two.
  JQ_INLINE void share(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      above = fmaxf(above, __shfl_xor_sync(~0u, above, distance));
      below = fmaxf(below, __shfl_xor_sync(~0u, below, distance));
    }
  }
  JQ_INLINE void hand_over(const Layout& layout, int64_t index) const {
    int64_t offsets[2];
    locate(layout, index, offsets);
    const int32_t sides[] = {__float_as_int(above), __float_as_int(below)};
    JQ_UNROLL
    for (int i = 0; i < 2; ++i) {
      int32_t* total = layout.parameters[i] + offsets[1];
      if (sides[i] > __ldcg(total)) atomicMax(total, sides[i]);  // most would only queue
    }
  }
};

template <class In>
__global__ void measure_elements(const __grid_constant__ Layout layout, int64_t first) {
  const int64_t index = first + int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= layout.size) return;
  Extent extent;
  extent.add(widen(static_cast<const In*>(layout.input)[index]));
  extent.hand_over(layout, index);
}

template <class In, int kWidth, int kSets>
__global__ void measure_vectors(const __grid_constant__ Layout layout, const Tiling tiling) {
  const Tiling::Column column = tiling.column();
  if (column.first >= column.end) return;
  Extent extents[kSets];
  ColumnReader<Vector<In, kWidth>> reader(layout.input, column, tiling.width);
  reader.for_each([&](int64_t, const Vector<In, kWidth>& x) {
    JQ_UNROLL
    for (int i = 0; i < kWidth; ++i) extents[i % kSets].add(widen(x.element[i]));
  });
  JQ_UNROLL
  for (int i = 0; i < kSets; ++i) extents[i].hand_over(layout, column.first * kWidth + i);
}

int64_t parameter_count(const Layout& layout) {
  int64_t count = 1;
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (parameters_vary(layout, axis)) count *= layout.sizes[axis];
  }
  return count;
}

template <class In>
void measure(const Call& call) {
  const Layout& layout = call.layout;
  for (int i = 0; i < 2; ++i) {
    cudaMemsetAsync(layout.parameters[i], 0, parameter_count(layout) * sizeof(float), call.stream);
  }
  constexpr int kWidth = 16 / sizeof(In);
  const Tiling tiling = make_tiling(layout, {kWidth, 16}, {kWidth, 64});
  const auto kernel =
      tiling.per_lane ? measure_vectors<In, kWidth, kWidth> : measure_vectors<In, kWidth, 1>;
  if (tiling.covered > 0)
    kernel<<<blocks_for(tiling.threads), kThreads, 0, call.stream>>>(layout, tiling);
  if (const int64_t left = layout.size - tiling.covered; left > 0) {
    measure_elements<In><<<blocks_for(left), kThreads, 0, call.stream>>>(layout, tiling.covered);
  }
}

JQ_INLINE void store_parameters(const Layout& layout, int64_t index, float scale,
                                float zero_point) {
  layout.parameters[0][index] = __float_as_int(scale);
  layout.parameters[1][index] = static_cast<int32_t>(zero_point);
}

__global__ void choose_parameters(const __grid_constant__ Layout layout, int64_t count,
                                  bool symmetric) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  float first = __int_as_float(layout.parameters[0][index]),
        second = __int_as_float(layout.parameters[1][index]);
  span(first, second, layout.range, symmetric);
  store_parameters(layout, index, first, second);
}

struct ChosenQuantizer : Quantizer<Rounding::kHalfEven> {
  static JQ_INLINE ChosenQuantizer prepare(Parameters given, CodeRange range) {
    return {make(given.real(0), to_float(given.integer(1)), range)};
  }
};

// A thread's codes make a store of 16 bytes or more, and it keeps 128 bytes of input.
constexpr int kRowThreads = 512, kRowLanes = 16;
template <class In>
constexpr int kKeptVectors = 128 / sizeof(Vector<In, kRowLanes>);

// A team of threads, a power of two, measures a row of `size` vectors and then quantizes it from
// their registers.
template <class In, class Out>
__global__ void __launch_bounds__(kRowThreads, 2)
    quantize_kept_rows(const __grid_constant__ Layout layout, int64_t rows, int size, int team,
                       bool symmetric) {
  const int64_t row = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) >> (__ffs(team) - 1);
  const int member = threadIdx.x & (team - 1);
  const auto for_each_kept = [=](auto visit) {
    JQ_UNROLL
    for (int i = 0; i < kKeptVectors<In>; ++i) {
      if (row < rows && member + i * team < size) visit(i, row * size + (member + i * team));
    }
  };
  Vector<In, kRowLanes> kept[kKeptVectors<In>];
  for_each_kept([&](int place, int64_t index) {
    kept[place] = static_cast<const Vector<In, kRowLanes>*>(layout.input)[index];
  });
  Extent extent;
  for_each_kept([&](int place, int64_t) {
    JQ_UNROLL
    for (int i = 0; i < kRowLanes; ++i) extent.add(widen(kept[place].element[i]));
  });
  extent.share(min(team, kWarp));
  if (team > kWarp) {
    __shared__ float2 of_warps[kRowThreads / kWarp];
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = {extent.above, extent.below};
    __syncthreads();
    const float2 other = of_warps[(threadIdx.x - member) / kWarp + (member & (team / kWarp - 1))];
    extent = {other.x, other.y};
    extent.share(team / kWarp);
  }
  if (row >= rows) return;
  float scale = extent.above, zero_point = extent.below;
  span(scale, zero_point, layout.range, symmetric);
  if (member == 0) store_parameters(layout, row, scale, zero_point);
  const auto quantize = Quantizer<Rounding::kHalfEven>::make(scale, zero_point, layout.range);
  const auto write = [&](bool general) {
    for_each_kept([&](int place, int64_t index) {
      Vector<Out, kRowLanes> y;
      JQ_UNROLL
      for (int i = 0; i < kRowLanes; ++i)
        y.element[i] = quantize(widen(kept[place].element[i]), {layout.range, general});
      static_cast<Vector<Out, kRowLanes>*>(layout.output)[index] = y;
    });
  };
  quantize.needs_general() ? write(true) : write(false);
}

template <class In, class Out, bool kSymmetric>
void quantize_dynamic(const Call& call) {
  constexpr int kMaxRowVectors = kKeptVectors<In> * kRowThreads;
  const Layout& layout = call.layout;
  const int64_t count = parameter_count(layout), row = layout.size / count, size = row / kRowLanes;
  const bool has_rows = layout.rank > 0 && !parameters_vary(layout, 0) && layout.sizes[0] == row;
  if (has_rows && row % kRowLanes == 0 && size <= kMaxRowVectors && can_take_vectors(layout)) {
    int team = 1;
    while (team < size && (team < 2 || kKeptVectors<In> * team < size)) team *= 2;
    quantize_kept_rows<In, Out>
        <<<divide_up(count * team, kRowThreads), kRowThreads, 0, call.stream>>>(layout, count, size,
                                                                                team, kSymmetric);
    return;
  }
  measure<In>(call);
  choose_parameters<<<blocks_for(count), kThreads, 0, call.stream>>>(layout, count, kSymmetric);
  map<ChosenQuantizer, 2, In, Out>(call);
}

}  // namespace

Launch select_extent(const Call& call) {
  return with_float(call.input, [](auto in) -> Launch { return measure<decltype(in)>; });
}

Launch select_quantize_dynamic(const Call& call, bool symmetric) {
  if (call.rounding != Rounding::kHalfEven) return nullptr;
  return with_float(call.input, [&](auto in) {
    return with_output_code(call.output, [&](auto out) -> Launch {
      using In = decltype(in);
      using Out = decltype(out);
      return symmetric ? quantize_dynamic<In, Out, true> : quantize_dynamic<In, Out, false>;
    });
  });
}

}  // namespace jq::cuda
