// Gives each thread vectors of elements that all have the same parameters, so that it prepares
// those once and keeps them in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <numeric>

#include "cuda/api.h"
#include "kernels/primitives.h"
#include "kernels/select.h"
#include "runtime/tensor.h"

namespace jq::cuda {

constexpr int kWarp = 32, kThreads = 256;

template <class T, int kCount, int kAlignment = (sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16)>
struct alignas(kAlignment) Vector {
  T element[kCount];
};

template <class T>
JQ_INLINE auto widen(T element) {
  return load(&element);
}
JQ_INLINE float widen(Float16 element) { return __half2float(__ushort_as_half(element.bits)); }

template <class Out, class Result>
JQ_INLINE Out narrow(Result result) {
  if constexpr (std::is_same_v<Out, Float16>) {
    return {__half_as_ushort(__float2half_rn(result))};
  } else if constexpr (std::is_same_v<Out, Bfloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(result))};
  } else {
    return static_cast<Out>(result);
  }
}

// A 64-bit division takes several times as long.
JQ_INLINE int64_t quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
}

// Where each of the first kCount operands has the element at a flat index.
template <int kCount>
JQ_INLINE void locate(const Layout& layout, int64_t index, int64_t (&offsets)[kCount]) {
  JQ_UNROLL
  for (int i = 0; i < kCount; ++i) offsets[i] = 0;
  JQ_ROLLED
  for (int axis = 0; axis < layout.rank; ++axis) {
    const int64_t rest = axis + 1 < layout.rank ? quotient(index, layout.sizes[axis]) : 0;
    const int64_t place = index - rest * layout.sizes[axis];
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i) offsets[i] += place * layout.strides[i][axis];
    index = rest;
  }
}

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

// The result is a sequence of slabs, in each of which the parameters repeat with a period. A tile
// is `depth` rows of `width` vectors of one slab, where a row is whole periods. A thread takes a
// column.
struct Tiling {
  int64_t slab, width, depth, tiles_per_slab, threads;
  int64_t covered;  // elements; any that are left are taken one by one
  bool per_lane;    // whether the elements of a vector differ in their parameters

  struct Column {
    int64_t first, end;  // in vectors
  };
  JQ_INLINE Column column() const {
    const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (thread >= threads) return {0, 0};
    const int64_t tile = quotient(thread, width), number = quotient(tile, tiles_per_slab);
    const int64_t start = (tile - number * tiles_per_slab) * width * depth;
    const int64_t end = start + width * depth < slab ? start + width * depth : slab;
    return {number * slab + start + thread - tile * width, number * slab + end};
  }
};

inline bool parameters_vary(const Layout& layout, int axis) {
  return std::any_of(layout.strides + 1, layout.strides + kMaxOperands,
                     [=](const int64_t* strides) { return strides[axis] != 0; });
}

inline bool can_take_vectors(const Layout& layout) {
  const auto address =
      reinterpret_cast<uintptr_t>(layout.input) | reinterpret_cast<uintptr_t>(layout.output);
  return address % 16 == 0 &&
         std::count(layout.strides[0], layout.strides[0] + layout.rank, 0) == 0;
}

struct Repetition {
  int64_t period, slab;  // in elements
};

inline Repetition repetition_of(const Layout& layout) {
  int axis = 0;
  int64_t period = 1;
  for (; axis < layout.rank && parameters_vary(layout, axis); ++axis) period *= layout.sizes[axis];
  int64_t slab = period;
  for (; axis < layout.rank && !parameters_vary(layout, axis); ++axis) slab *= layout.sizes[axis];
  return {period, slab};
}

// The elements of a vector, and the most vectors that a thread should take.
struct ColumnShape {
  int lanes, depth;
};

inline Tiling make_tiling(const Layout& layout, ColumnShape if_shared, ColumnShape if_per_lane) {
  const auto [period, slab] = repetition_of(layout);
  const bool per_lane = period > 1;
  const ColumnShape shape = per_lane ? if_per_lane : if_shared;
  const int64_t count = shape.lanes, vectors = slab / count, slabs = layout.size / slab;
  if (!can_take_vectors(layout) || vectors == 0 || (slabs > 1 && slab % count != 0)) return {};

  // Deep tiles repay preparing, but must leave threads enough for the whole device.
  const int64_t wanted_depth = std::clamp<int64_t>(layout.size / count >> 18, 4, shape.depth);
  constexpr int64_t kMostWidth = 4096;  // so that a thread's loads lie near one another
  const int64_t wanted_width =
      std::min(vectors, std::clamp<int64_t>(vectors / wanted_depth, 4, kMostWidth));
  const int64_t width = round_up(wanted_width, std::lcm(period, count) / count);
  const int64_t tiles = divide_up(vectors, width * wanted_depth);
  return {vectors,
          width,
          divide_up(vectors, width * tiles),
          tiles,
          slabs * tiles * width,
          slabs * vectors * count,
          per_lane};
}

inline unsigned blocks_for(int64_t threads) { return divide_up(threads, kThreads); }

// Reads a column with several loads in flight. The first start at once, so that they overlap with
// the preparing of parameters.
template <class Loaded>
class ColumnReader {
 public:
  JQ_INLINE ColumnReader(const void* vectors, Tiling::Column column, int64_t step)
      : vectors_(static_cast<const Words*>(vectors)), column_(column), step_(step) {
    load();
  }

  // Calls visit(index, vector).
  template <class Visit>
  JQ_INLINE void for_each(Visit visit) {
    for (; column_.first < column_.end; column_.first += kInFlight * step_, load()) {
      JQ_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t index = column_.first + i * step_;
        if (index < column_.end) visit(index, bit_cast<Loaded>(loaded_[i]));
      }
    }
  }

 private:
  static constexpr int kInFlight = sizeof(Loaded) == 8 ? 8 : 4;
  // The compiler would unpack narrower elements at once, and so wait for each load.
  using Words = Vector<uint32_t, sizeof(Loaded) / 4>;

  JQ_INLINE void load() {
    JQ_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (column_.first + i * step_ < column_.end) loaded_[i] = vectors_[column_.first + i * step_];
    }
  }

  const Words* vectors_;
  Tiling::Column column_;
  int64_t step_;
  Words loaded_[kInFlight];
};

}  // namespace jq::cuda
