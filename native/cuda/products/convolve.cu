// Matrix products and convolutions of codes on the tensor cores. A tile copies its rows straight
// from the images, so no matrix of windows is ever stored.
#include "cuda/products/finish.cuh"
#include "cuda/products/gpu.h"
#include "cuda/products/window.cuh"

namespace jq::cuda {
namespace {

template <class Tile>
class WindowSource {
 public:
  JQ_INLINE WindowSource(const Layer& layer, Place<Tile> place, Margins<Tile>& margins,
                         int first_step)
      : layer_(layer),
        place_(place),
        margins_(margins),
        flip_(layer.input_is_signed ? 0 : 0x80808080),
        to_(kept(row_chunk_at(Tile::copied_row(0), Tile::copied_chunk()))),
        left_(layer.depth - first_step * kStepDepth - Tile::copied_chunk() * kChunkBytes),
        tap_(layer, layer.depth - left_) {}

  JQ_INLINE void start() {
    sums_rows_ = prepare_margins(layer_, place_, margins_);
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i) {
      corners_[i] = Corner(layer_, place_.row + Tile::copied_row(i));
      padding_[i] =
          kept((margins_.input_zero_points[Tile::copied_row(i)] & 0xff) * 0x01010101u ^ flip_);
    }
  }

  JQ_INLINE void copy(uint32_t stage) {
    if (layer_.channels % kChunkBytes == 0) {
      copy_chunks(stage), tap_.advance(layer_, kStageDepth);
    } else {
      copy_bytes(stage), tap_ = Tap(layer_, layer_.depth - left_ + kStageDepth);
    }
    left_ -= kStageDepth;
  }

  // Makes unsigned codes signed, and sums the rows for weights that have zero points.
  JQ_INLINE void look_at(uint32_t stage) {
    if (!flip_ && !sums_rows_) return;
    JQ_ROLLED
    for (int i = 0; i < Tile::kRowsPerThread; ++i) {
      Four<uint32_t> codes = in_shared<Four<uint32_t>>(chunk_at(stage, i));
      int32_t sum = 0;
      for (uint32_t& quad : codes.element)
        sum = __dp4a(static_cast<int32_t>(quad ^= flip_), 0x01010101, sum);
      in_shared<Four<uint32_t>>(chunk_at(stage, i)) = codes;
      if (sums_rows_) atomicAdd(&margins_.row_sums[Tile::copied_row(i)], sum);
    }
  }

  JQ_INLINE bool has_row_sums() const { return sums_rows_; }

 private:
  JQ_INLINE uint32_t chunk_at(uint32_t stage, int index) const {
    return stage + to_ + index * Tile::kRowsAtOnce * kStageDepth;
  }

  // Real zero lies around the image, and past the depth a code that adds nothing.
  JQ_INLINE void copy_chunks(uint32_t stage) const {
    const uint32_t offset = tap_.offset(layer_);
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i) {
      const bool is_inside = (left_ > 0) & corners_[i].sees(layer_, tap_);
      const uint32_t codes = left_ > 0 ? padding_[i] : flip_;
      copy_chunk<true>(chunk_at(stage, i), layer_.input + (corners_[i].offset + offset), is_inside);
      if (!is_inside) in_shared<Four<uint32_t>>(chunk_at(stage, i)) = {codes, codes, codes, codes};
    }
  }

  JQ_INLINE void copy_bytes(uint32_t stage) const {
    Tap tap = tap_;
    JQ_ROLLED
    for (int at = 0; at < kChunkBytes; at += kQuad) {
      uint32_t quads[Tile::kRowsPerThread] = {};
      JQ_UNROLL
      for (int byte = 0; byte < kQuad; ++byte, tap.step(layer_)) {
        const uint32_t offset = tap.offset(layer_);
        const bool is_past = left_ <= at + byte;
        JQ_UNROLL
        for (int i = 0; i < Tile::kRowsPerThread; ++i) {
          const uint32_t code =
              load_byte_or(layer_.input + (corners_[i].offset + offset),
                           !is_past & corners_[i].sees(layer_, tap), is_past ? flip_ : padding_[i]);
          quads[i] = __byte_perm(quads[i], code, 0x4321);
        }
      }
      JQ_UNROLL
      for (int i = 0; i < Tile::kRowsPerThread; ++i)
        in_shared<uint32_t>(chunk_at(stage, i) + at) = quads[i];
    }
  }

  const Layer& layer_;
  const Place<Tile> place_;
  Margins<Tile>& margins_;
  const uint32_t flip_, to_;
  int left_;  // of the depth, from this thread's next chunk on
  Tap tap_;
  Corner corners_[Tile::kRowsPerThread];
  uint32_t padding_[Tile::kRowsPerThread];
  bool sums_rows_ = false;
};

template <class Tile>
using Loop = TileLoop<Tile, WindowSource<Tile>>;

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    convolve_tile(const __grid_constant__ Layer layer) {
  extern __shared__ __align__(1024) uint8_t shared[];
  auto& margins = *reinterpret_cast<Margins<Tile>*>(shared + Loop<Tile>::kBytes);
  const Place<Tile> place(layer);
  const int lines = (layer.depth + kDepthMultiple - 1) / kDepthMultiple * (kDepthMultiple / kQuad);
  const TilePanels panels = {
      layer.weights + int64_t{place.column / kPanelColumns} * (lines + 1) * kLineBytes,
      (layer.columns - place.column + kPanelColumns - 1) / kPanelColumns, lines, lines + 1};
  if (const int own = 4 * threadIdx.x; own < Tile::kColumns && own / kPanelColumns < panels.count) {
    const uint8_t* line = panels.first + (own / kPanelColumns * (lines + 1) + lines) * kLineBytes;
    copy_chunk(shared_address(&margins.column_sums[own / 4]),
               line + own % kPanelColumns * sizeof(int32_t), true);
  }

  const int steps = (layer.depth + kStepDepth - 1) / kStepDepth;
  const int share = (steps + 2 * Tile::kSlices - 1) / (2 * Tile::kSlices) * 2;
  const int first = Tile::slice() * share;
  WindowSource<Tile> source(layer, place, margins, first);
  LaneSums<Tile, int32_t> sums;
  Loop<Tile>(source, panels, first, min(first + share, steps)).run(shared, sums);
  const bool has_row_sums = source.has_row_sums();
  sums.spill(shared);
  __syncthreads();

  const int own = threadIdx.x % (Tile::kColumns / 4);
  const Four<int32_t> column_sums = margins.column_sums[own],
                      zero_points = margins.weight_zero_points[own];
  finish_tile(layer, place, margins, [&](int row, int column) {
    Four<uint32_t> four = sum_slices<Tile, uint32_t>(shared, row, column);
    const uint32_t zero_point = margins.input_zero_points[row];
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) four.element[i] -= zero_point * column_sums.element[i];
    if (has_row_sums) {
      const uint32_t centred = margins.row_sums[row] - zero_point * layer.depth;
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) four.element[i] -= centred * zero_points.element[i];
    }
    return bit_cast<Four<int32_t>>(four);
  });
}

template <class Tile>
void launch(const Layer& layer, cudaStream_t stream) {
  constexpr int kBytes = Loop<Tile>::kBytes + sizeof(Margins<Tile>);
  static_assert(kBytes <= kLeastSharedBytes);
  cudaFuncSetAttribute(convolve_tile<Tile>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  convolve_tile<Tile><<<Place<Tile>::count(layer), Tile::kThreads, kBytes, stream>>>(layer);
}

using Wide = TileShape<16, 1, 1, 8, 1, 5, 2>;    // 128 rows by 128 columns
using Narrow = TileShape<16, 1, 2, 4, 1, 4, 2>;  // 256 by 64
using Small = TileShape<2, 2, 2, 1, 4, 4, 2>;    // 32 by 32, in four slices

}  // namespace

void convolve(const Layer& layer, cudaStream_t stream) {
  if (convolve_pointwise(layer, stream)) return;
  const int multiprocessors = Gpu().multiprocessors;
  const bool fills_wide =
      round_up(layer.columns, Wide::kColumns) == round_up(layer.columns, Narrow::kColumns) ||
      layer.columns > 4 * Wide::kColumns;
  if (layer.rows <= 2 * Small::kRows || 4 * Place<Narrow>::count(layer) < multiprocessors) {
    launch<Small>(layer, stream);
  } else if (fills_wide) {
    launch<Wide>(layer, stream);
  } else {
    launch<Narrow>(layer, stream);
  }
}

}  // namespace jq::cuda
