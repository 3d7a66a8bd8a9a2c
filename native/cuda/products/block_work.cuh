// What a thread block of a product in blocks multiplies, and how it reads the parameters.
#pragma once

#include "cuda/products/tile.cuh"
#include "kernels/blocks/short_parameters.h"

namespace jq::cuda {

// For one block of some columns: their scales, and what each adds to a sum for each unit of a
// row's sum.
template <int kCount>
struct ColumnParameters {
  float scales[kCount];
  int32_t offsets[kCount];
};

// The same as they are stored. Decoding is a step of its own, so that it need not wait for a load.
template <int kCount>
struct StoredParameters {
  Vector<float, kCount> floats = {};
  Vector<uint16_t, kCount> words = {};
  Vector<int8_t, kCount> zero_points = {};

  template <int kBits>
  JQ_INLINE ColumnParameters<kCount> decode(Type scale_type) const {
    ColumnParameters<kCount> decoded;
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      decoded.scales[i] = floats.element[i];
      decoded.offsets[i] = -zero_points.element[i] - (kBits == 4 ? kNibbleOffset : 0);
    }
    if (scale_type == Type::kFloat32) return decoded;
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      decoded.scales[i] = short_scale(words.element[i], scale_type);
      if (scale_type == Type::kUint16) decoded.offsets[i] -= joint_zero_point(words.element[i]);
    }
    return decoded;
  }
};

// Where one block of a panel has its parameters.
struct PanelParameters {
  const uint8_t* scales;
  const int8_t* zero_points;
  Type scale_type;

  template <int kCount>
  JQ_INLINE StoredParameters<kCount> load(int column) const {
    StoredParameters<kCount> stored;
    const auto read = [&](auto& to, const void* from) {
      to = static_cast<const std::remove_reference_t<decltype(to)>*>(from)[column / kCount];
    };
    if (zero_points) read(stored.zero_points, zero_points);
    scale_type == Type::kFloat32 ? read(stored.floats, scales) : read(stored.words, scales);
    return stored;
  }
};

JQ_INLINE float centred(uint32_t sum, uint32_t offset, int2 row) {
  return to_float(sum + offset * row.y);
}

struct Work {
  const BlockMatrices& matrices;
  int row, column, batch;
  int64_t panel;        // among those of all the matrices
  const int8_t* codes;  // of the whole batch
  const int2* row_blocks;

  JQ_INLINE int scale_bytes() const { return matrices.scale_type == Type::kFloat32 ? 4 : 2; }
  JQ_INLINE int panels_left() const {
    return (matrices.columns - column + kPanelColumns - 1) / kPanelColumns;
  }
  JQ_INLINE PanelParameters parameters(int own_panel, int block, int blocks) const {
    const int64_t at = ((panel + own_panel) * blocks + block) * kPanelColumns;
    return {matrices.scales + at * scale_bytes(),
            matrices.zero_points ? matrices.zero_points + at : nullptr, matrices.scale_type};
  }
};

// Tiles of the same columns follow each other, so that their weights come from memory once.
template <class Tile>
JQ_INLINE Work find_work(const BlockProducts& call) {
  const unsigned down = (call.rows + Tile::kRows - 1) / Tile::kRows;
  int strip = blockIdx.x / down, product = 0;
  const auto strips = [&] {
    return (call.matrices[product].columns + Tile::kColumns - 1) / Tile::kColumns;
  };
  for (; strip >= strips(); ++product) strip -= strips();
  const BlockMatrices& matrices = call.matrices[product];
  const int row = blockIdx.x % down * Tile::kRows, column = strip * Tile::kColumns,
            batch = blockIdx.y;
  const int64_t choice =
      matrices.count == 1 ? 0 : clamp(matrices.choices[batch], 0, matrices.count - 1);
  const int64_t rows_batch = call.shares_rows ? 0 : batch;
  return {
      matrices,
      row,
      column,
      batch,
      choice * ((matrices.columns + kPanelColumns - 1) / kPanelColumns) + column / kPanelColumns,
      call.codes + rows_batch * call.rows * call.padded_depth,
      reinterpret_cast<const int2*>(call.row_blocks) +
          rows_batch * call.blocks.count * call.padded_rows + row};
}

}  // namespace jq::cuda
