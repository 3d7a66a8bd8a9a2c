// Brings quantized rows, and the parameters of their blocks, to the loop of tile.cuh.
#pragma once

#include "cuda/products/block_work.cuh"

namespace jq::cuda {

// The steps that a slice takes: whole blocks, or else whole stages.
struct Slice {
  int first_block, first, end;
};

template <class Tile, bool kHasBlocks>
JQ_INLINE Slice find_slice(const BlockProducts& call) {
  const int steps = call.padded_depth / kStepDepth,
            unit = kHasBlocks ? call.blocks.octets * kOctet / kStepDepth : 2;
  const int units = (steps + unit * Tile::kSlices - 1) / (unit * Tile::kSlices);
  const int first = Tile::slice() * units * unit;
  return {Tile::slice() * units, first, min(first + units * unit, steps)};
}

// With several blocks, it scales the sums at the end of each, and adds them to float totals.
template <class Tile, int kBits, bool kHasBlocks>
class BlockSource {
 public:
  // A step that ends a block brings its parameters: the rows', and then for each panel its scales
  // and its zero points.
  static constexpr int kRowChunks = Tile::kRows * sizeof(int2) / kChunkBytes, kScaleChunks = 4;
  static constexpr int kPanelChunks = kScaleChunks + 1;
  static constexpr int kChunks = kRowChunks + Tile::kColumns / kPanelColumns * kPanelChunks;
  static constexpr int kStageBytes = kHasBlocks ? 2 * kChunks * kChunkBytes : 0;
  static_assert(kChunks <= Tile::kSliceThreads);

  JQ_INLINE BlockSource(const BlockProducts& call, const Work& work, Slice slice)
      : block_steps_(call.blocks.octets * kOctet / kStepDepth),
        scale_type_(work.matrices.scale_type),
        has_zero_points_(work.matrices.zero_points),
        to_(kept(row_chunk_at(Tile::copied_row(0), Tile::copied_chunk()))),
        codes_(kept(work.codes + int64_t{work.row} * call.padded_depth + slice.first * kStepDepth +
                    Tile::copied_chunk() * kChunkBytes)),
        steps_to_copy_(slice.end - slice.first),
        copied_left_(block_steps_),
        steps_left_(block_steps_) {
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i)
      offsets_[i] =
          kept(work.row + Tile::copied_row(i) < call.rows ? Tile::copied_row(i) * call.padded_depth
                                                          : kNoRow);
    if (kHasBlocks) find_parameters(call, work, slice.first_block);
  }

  JQ_INLINE void start() const { wait_for_last_kernel(); }

  JQ_INLINE void copy(uint32_t stage) {
    const bool is_within = Tile::copied_chunk() / 2 < steps_to_copy_;
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i)
      copy_chunk(stage + to_ + i * Tile::kRowsAtOnce * kStageDepth, codes_ + offsets_[i],
                 is_within & (offsets_[i] != kNoRow));
    JQ_UNROLL
    for (int half = 0; kHasBlocks && half < 2; ++half) {
      if (--copied_left_ > 0) continue;
      constexpr int kOwnAt = TileLoop<Tile, kBits, BlockSource>::kOwnAt;
      copy_chunk(stage + kOwnAt + (half * kChunks + Tile::thread()) * kChunkBytes, parameters_,
                 (block_stride_ != 0) & (half < steps_to_copy_));
      parameters_ += block_stride_, copied_left_ = block_steps_;
    }
    codes_ += kStageDepth, steps_to_copy_ -= 2;
  }

  JQ_INLINE void look_at(uint32_t) const {}
  JQ_INLINE bool starts_block() const { return kHasBlocks && steps_left_ == block_steps_; }
  JQ_INLINE bool ends_block() { return kHasBlocks && --steps_left_ == 0; }

  JQ_INLINE void take(uint32_t own, int half, LaneSums<Tile, int32_t>& sums) {
    steps_left_ = block_steps_, own += half * kChunks * kChunkBytes;
    ColumnParameters<2> columns[Tile::kPanels];
    const auto decode = [&](Type scale_type, bool has_zero_points) {
      JQ_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const uint32_t at =
            own + (kRowChunks + (Tile::warp_panel() + panel) * kPanelChunks) * kChunkBytes;
        const int8_t* zero_points = &in_shared<int8_t>(at + kScaleChunks * kChunkBytes);
        const PanelParameters copied = {&in_shared<uint8_t>(at),
                                        has_zero_points ? zero_points : nullptr, scale_type};
        columns[panel] = copied.load<2>(Tile::lane_column()).template decode<kBits>(scale_type);
      }
    };
    // With few rows, decoding any format would take longer than all the rest.
    if (scale_type_ == Type::kUint16) {
      decode(Type::kUint16, false);
    } else if (scale_type_ == Type::kFloat32 && !has_zero_points_) {
      decode(Type::kFloat32, false);
    } else {
      decode(scale_type_, has_zero_points_);
    }
    JQ_UNROLL
    for (int octet = 0; octet < Tile::kOctets; ++octet) {
      const auto rows =
          in_shared<Vector<int2, 2>>(own + (Tile::lane_row() + 8 * octet) * sizeof(int2));
      JQ_UNROLL
      for (int i = 0; i < 4 * Tile::kPanels; ++i) {
        const int panel = i / 4, column = i / 2 % 2;
        const int2 row = rows.element[i % 2];
        float& total = totals.parts[panel][octet][i % 4];
        total = multiply_add(
            centred(sums.parts[panel][octet][i % 4], columns[panel].offsets[column], row),
            bit_cast<float>(row.x) * columns[panel].scales[column], total);
      }
    }
  }

  LaneSums<Tile, float> totals;

 private:
  static constexpr uint32_t kNoRow = ~0u;

  // A thread copies the same chunk of every block's parameters, or none.
  JQ_INLINE void find_parameters(const BlockProducts& call, const Work& work, int block) {
    const int chunk = Tile::thread();
    const int panel = (chunk - kRowChunks) / kPanelChunks,
              part = (chunk - kRowChunks) % kPanelChunks;
    const void* first = nullptr;
    if (chunk < kRowChunks) {
      first = work.row_blocks + int64_t{block} * call.padded_rows + 2 * chunk;
      if (work.row + 2 * chunk < call.rows) block_stride_ = call.padded_rows * sizeof(int2);
    } else if (chunk < kChunks && panel < work.panels_left()) {
      const PanelParameters found = work.parameters(panel, block, call.blocks.count);
      if (part < work.scale_bytes()) {
        first = found.scales + part * kChunkBytes,
        block_stride_ = kPanelColumns * work.scale_bytes();
      } else if (part == kScaleChunks && found.zero_points) {
        first = found.zero_points, block_stride_ = kPanelColumns;
      }
    }
    parameters_ = kept(static_cast<const uint8_t*>(first)), block_stride_ = kept(block_stride_);
  }

  const int block_steps_;
  const Type scale_type_;
  const bool has_zero_points_;
  const uint32_t to_;
  const int8_t* codes_;
  const uint8_t* parameters_ = nullptr;
  uint32_t offsets_[Tile::kRowsPerThread], block_stride_ = 0;
  int steps_to_copy_, copied_left_, steps_left_;  // The last two are of the current block.
};

}  // namespace jq::cuda
