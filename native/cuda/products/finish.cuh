// Takes a tile of a layer's int32 sums to its results, with the arithmetic of the CPU's kernels.
#pragma once

#include "cuda/products/tile.cuh"
#include "kernels/rescale.h"

namespace jq::cuda {

template <class T>
JQ_INLINE T parameter(Shared<T> shared, int index) {
  return __ldg(shared.data + index * shared.stride);
}

// A zero point, as if the codes were signed.
JQ_INLINE int32_t signed_zero_point(Shared<int32_t> shared, int index, bool is_signed) {
  const int32_t offset = is_signed ? 0 : 128;
  return clamp(parameter(shared, index), CodeRange{offset - 128, offset + 127}) - offset;
}

// What a tile's rows and columns need, in shared memory. Zero points add two products to a sum:
//
//   sum - input zero point * column's sum - weight zero point * row's centred sum
template <class Tile>
struct Margins {
  int32_t input_zero_points[Tile::kRows], row_sums[Tile::kRows];
  float input_scales[Tile::kRows];
  Four<int32_t> column_sums[Tile::kColumns / 4], weight_zero_points[Tile::kColumns / 4];
  // Each column's finish, as [word][column].
  Four<int32_t> words[sizeof(OutputStage<Rounding::kDouble>) / 4][Tile::kColumns / 4];
};

template <Rounding kRounding>
struct ToCodes {
  using Result = int32_t;
  OutputStage<kRounding> stage;

  static JQ_INLINE ToCodes make(const Layer& layer, int column) {
    const float scale = parameter(layer.scale, column);
    const Bounds bounds = activation_bounds<kRounding>(
        layer.low, layer.high, scale, parameter(layer.zero_point, column), layer.range);
    const auto ratio = product_ratio<kRounding>(parameter(layer.input_scale, 0),
                                                parameter(layer.weight_scale, column), scale);
    return {OutputStage<kRounding>::make(parameter(layer.bias, column), ratio, bounds.zero_point,
                                         bounds.low, bounds.high)};
  }
  JQ_INLINE bool needs_general() const { return stage.needs_general(); }
  JQ_INLINE int32_t operator()(int32_t sum, float, bool general) const {
    return stage(sum, {{}, general});
  }
  template <class... Arguments>
  static JQ_INLINE void store(Type type, const Arguments&... arguments) {
    type <= Type::kUint8 ? store_four<uint8_t>(arguments...) : store_four<uint16_t>(arguments...);
  }
};

struct ToSums {
  using Result = int32_t;
  int32_t bias, low;

  static JQ_INLINE ToSums make(const Layer& layer, int column) {
    return {parameter(layer.bias, column), layer.low == 0 ? 0 : INT32_MIN};
  }
  JQ_INLINE bool needs_general() const { return false; }
  JQ_INLINE int32_t operator()(int32_t sum, float, bool) const {
    return max(saturating_add(sum, bias), low);
  }
  template <class... Arguments>
  static JQ_INLINE void store(Type, const Arguments&... arguments) {
    store_four<int32_t>(arguments...);
  }
};

struct ToFloats {
  using Result = float;
  int32_t bias;
  float weight_scale, low, high;

  static JQ_INLINE ToFloats make(const Layer& layer, int column) {
    return {parameter(layer.bias, column), parameter(layer.weight_scale, column), layer.low,
            layer.high};
  }
  JQ_INLINE bool needs_general() const { return false; }
  JQ_INLINE float operator()(int32_t sum, float input_scale, bool) const {
    const float x = to_float(saturating_add(sum, bias)) * (input_scale * weight_scale);
    const float raised = low > x ? low : x;
    return high < raised ? high : raised;
  }
  template <class... Arguments>
  static JQ_INLINE void store(const Arguments&... arguments) {
    store_floats(arguments...);
  }
};

// Calls visit(Finish{}) with the finish that the layer asks for.
template <class Visit>
JQ_INLINE void with_finish(const Layer& layer, Visit visit) {
  if (layer.output_type == Type::kInt32) return visit(ToSums{});
  if (layer.output_type > Type::kInt32) return visit(ToFloats{});
  switch (layer.rounding) {
    case Rounding::kHalfEven:
      return visit(ToCodes<Rounding::kHalfEven>{});
    case Rounding::kHalfAway:
      return visit(ToCodes<Rounding::kHalfAway>{});
    case Rounding::kTowardZero:
      return visit(ToCodes<Rounding::kTowardZero>{});
    case Rounding::kDouble:
      return visit(ToCodes<Rounding::kDouble>{});
    case Rounding::kDoubleUp:
      return visit(ToCodes<Rounding::kDoubleUp>{});
    case Rounding::kSingle:
      return visit(ToCodes<Rounding::kSingle>{});
    case Rounding::kFloat64:
      return visit(ToCodes<Rounding::kFloat64>{});
  }
}

// The thread block's tile. Those of the same rows follow each other, and so find them in the cache.
template <class Tile>
struct Place {
  int row, column;

  JQ_INLINE explicit Place(const Layer& layer) {
    const unsigned across = (layer.columns + Tile::kColumns - 1) / Tile::kColumns;
    row = blockIdx.x / across * Tile::kRows, column = blockIdx.x % across * Tile::kColumns;
  }
  static int64_t count(const Layer& layer) {
    return divide_up(layer.rows, Tile::kRows) * divide_up(layer.columns, Tile::kColumns);
  }
};

// Fills in the margins but the sums. Gives whether any weight zero point is not 0.
template <class Tile>
JQ_INLINE bool prepare_margins(const Layer& layer, Place<Tile> place, Margins<Tile>& margins) {
  static_assert(Tile::kColumns <= Tile::kThreads);
  int32_t weight_zero_point = 0;
  if (const int own = threadIdx.x; own < Tile::kColumns) {
    const int column = min(place.column + own, layer.columns - 1);
    weight_zero_point =
        signed_zero_point(layer.weight_zero_point, column, layer.weights_are_signed);
    margins.weight_zero_points[own / 4].element[own % 4] = weight_zero_point;
    with_finish(layer, [&](auto kind) {
      const auto words = bit_cast<Vector<int32_t, sizeof kind / 4, 4>>(kind.make(layer, column));
      JQ_UNROLL
      for (unsigned i = 0; i < sizeof kind / 4; ++i)
        margins.words[i][own / 4].element[own % 4] = words.element[i];
    });
  }
  const bool varies = layer.input_scale.stride || layer.input_zero_point.stride;
  for (int row = threadIdx.x; row < Tile::kRows; row += Tile::kThreads) {
    const int image =
        varies ? min(place.row + row, layer.rows - 1) / (layer.height.outputs * layer.width.outputs)
               : 0;
    margins.input_scales[row] = parameter(layer.input_scale, image);
    margins.input_zero_points[row] =
        signed_zero_point(layer.input_zero_point, image, layer.input_is_signed);
    margins.row_sums[row] = 0;
  }
  return __syncthreads_or(weight_zero_point);
}

// A thread finishes four columns, in every so many rows. sums_of(row, column) gives them.
template <class Tile, class Sums>
JQ_INLINE void finish_tile(const Layer& layer, Place<Tile> place, const Margins<Tile>& margins,
                           Sums sums_of) {
  constexpr int kAcross = Tile::kColumns / 4;
  const int own = threadIdx.x % kAcross, column = place.column + 4 * own;
  const int rows = min(Tile::kRows, layer.rows - place.row), columns = layer.columns;
  if (column >= columns) return;
  with_finish(layer, [&](auto kind) {
    using Finish = decltype(kind);
    Vector<int32_t, sizeof kind / 4, 4> words[4];
    JQ_UNROLL
    for (unsigned i = 0; i < sizeof kind; ++i)
      words[i % 4].element[i / 4] = margins.words[i / 4][own].element[i % 4];
    Finish finishes[4];
    bool general = false;
    JQ_UNROLL
    for (int i = 0; i < 4; ++i)
      general |= (finishes[i] = bit_cast<Finish>(words[i])).needs_general();
    const auto finish_rows = [&](auto is_general) {
      _Pragma("unroll 2") for (int row = threadIdx.x / kAcross; row < rows;
                               row += Tile::kThreads / kAcross) {
        const Four<int32_t> sums = sums_of(row, 4 * own);
        Four<typename Finish::Result> results;
        JQ_UNROLL
        for (int i = 0; i < 4; ++i)
          results.element[i] =
              finishes[i](sums.element[i], margins.input_scales[row], is_general.value);
        Finish::store(layer.output_type, layer.output, int64_t{place.row + row} * columns + column,
                      columns, columns - column, results);
      }
    };
    general ? finish_rows(std::true_type{}) : finish_rows(std::false_type{});
  });
}

}  // namespace jq::cuda
