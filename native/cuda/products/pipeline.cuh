// Hopper's loop for many float rows. One warp group has the copy engine fill the stages, and two
// empty them, each at its own pace. So one scales a block's sums while the other multiplies.
//
// A stage is kDeepStage depths here. The codes must lie as the stages of tile.cuh have them.
#pragma once

#include "cuda/products/block_work.cuh"

namespace jq::cuda {

constexpr int kWarpGroup = 4 * kWarp, kDeepStage = 2 * kStageDepth;

template <class Tile, int kBits, bool kHasBlocks>
class Pipeline {
 public:
  static constexpr int kSteps = kDeepStage / kStepDepth, kStepBytes = kBits * kLineBytes;
  static constexpr int kPanels = Tile::kColumns / kPanelColumns, kPanelBytes = kSteps * kStepBytes;
  // A stage has two halves of codes, the weights, the rows' scales and the columns' parameters.
  static constexpr int kHalfBytes = Tile::kRows * kStageDepth, kWeightsAt = 2 * kHalfBytes;
  static constexpr int kRowsAt = kWeightsAt + kPanels * kPanelBytes;
  static constexpr int kColumnsAt = kRowsAt + kHasBlocks * Tile::kRows * sizeof(float);
  static constexpr int kStageBytes = kColumnsAt + kHasBlocks * Tile::kColumns * sizeof(int2);
  static constexpr int kBarriersAt = std::max(Tile::kStages * kStageBytes, Tile::kSumBytes);
  static constexpr int kBytes = kBarriersAt + 2 * Tile::kStages * sizeof(uint64_t);

  // The weights of a block are centred before they are multiplied, for which bytes have no room.
  static bool serves(const BlockProducts& call) {
    const auto needs_centring = [](const BlockMatrices& matrices) {
      return matrices.zero_points || matrices.scale_type == Type::kUint16;
    };
    return call.blocks.octets * kOctet % kDeepStage == 0 &&
           !(kHasBlocks && kBits == 8 &&
             std::any_of(call.matrices, call.matrices + call.products, needs_centring));
  }

  // All threads make it.
  JQ_INLINE Pipeline(const BlockProducts& call, const Work& work, uint8_t* shared)
      : call_(call),
        work_(work),
        shared_(kept(shared_address(shared))),
        stages_(call.padded_depth / kDeepStage),
        block_stages_(call.blocks.octets * kOctet / kDeepStage) {
    if (threadIdx.x < Tile::kStages) {
      make_barrier(filled(threadIdx.x), kCopies + kHasBlocks * kWarp);
      make_barrier(emptied(threadIdx.x), Tile::kThreads / kWarp);
      show_stores_to_warp_group();
    }
    __syncthreads();
    wait_for_last_kernel();
  }

  // The warps of one group take turns at the stages, since each must wait for its loads. Some
  // lanes copy one part each, and all bring the parameters of four rows and four columns.
  JQ_INLINE void fill(int warp, int lane) const {
    static_assert(!kHasBlocks || (Tile::kColumns == 4 * kWarp && Tile::kRows == 4 * kWarp));
    static_assert(Tile::kStages % kFillers == 0);  // A slot is always the same warp's.
    const int rows = min(Tile::kRows, call_.rows - work_.row), last_panel = work_.panels_left() - 1;
    const int half = lane - kPanels;
    const bool copies_weights = half < 0;
    const auto* const first = copies_weights
                                  ? work_.matrices.panels + (work_.panel + min(lane, last_panel)) *
                                                                work_.matrices.lines * kLineBytes
                                  : reinterpret_cast<const uint8_t*>(work_.codes) +
                                        (int64_t{half} * call_.rows + work_.row) * kStageDepth;
    const int to = copies_weights ? kWeightsAt + lane * kPanelBytes : half * kHalfBytes;
    const int bytes = copies_weights ? kPanelBytes : rows * kStageDepth;
    const int64_t stride = copies_weights ? kPanelBytes : int64_t{call_.rows} * kDeepStage;
    JQ_ROLLED
    for (int stage = warp; stage < stages_; stage += kFillers) {
      const int slot = stage % Tile::kStages, block = stage / block_stages_;
      const uint32_t at = shared_ + slot * kStageBytes;
      Four<int32_t> row_scales;
      StoredParameters<4> stored;
      if constexpr (kHasBlocks) {
        JQ_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int row = min(lane / 4 * 16 + i / 2 * 8 + lane % 4 * 2 + i % 2, rows - 1);
          row_scales.element[i] = work_.row_blocks[block * call_.padded_rows + row].x;
        }
        stored = work_.parameters(min(lane / 4, last_panel), block, call_.blocks.count)
                     .load<4>(lane % 4 * 4);
      }
      wait_for_phase(emptied(slot), (stage / Tile::kStages + 1) % 2);
      if (lane < kCopies) copy_and_arrive(at + to, first + stage * stride, bytes, filled(slot));
      if constexpr (kHasBlocks) {
        const ColumnParameters<4> four = stored.decode<kBits>(work_.matrices.scale_type);
        JQ_UNROLL
        for (int i = 0; i < 4; i += 2) {
          in_shared<Columns>(at + kColumnsAt + (2 * lane + i / 2) * sizeof(Columns)) = {
              {four.scales[i], four.scales[i + 1]},
              {centring(four.offsets[i]), centring(four.offsets[i + 1])}};
        }
        in_shared<Four<int32_t>>(at + kRowsAt + lane * sizeof row_scales) = row_scales;
        arrive(filled(slot));
      }
    }
  }

  JQ_INLINE void multiply(LaneSums<Tile, int32_t>& sums, LaneSums<Tile, float>& totals) const {
    const uint32_t weights_at = kept(kWeightsAt + Tile::warp_panel() * kPanelBytes +
                                     threadIdx.x % 4 * kLineBytes + Tile::lane_column() * kQuad);
    const uint32_t columns_at = kept(
        kColumnsAt + (Tile::warp_panel() * kPanelColumns + Tile::lane_column()) * sizeof(int2));
    const uint32_t rows_at = kept(kRowsAt + threadIdx.x % 4 * sizeof(Four<float>));
    JQ_ROLLED
    for (int stage = 0, left = block_stages_; stage < stages_; ++stage) {
      const unsigned slot = static_cast<unsigned>(stage) % Tile::kStages;
      const uint32_t at = shared_ + slot * kStageBytes;
      wait_for_phase(filled(slot), static_cast<unsigned>(stage) / Tile::kStages % 2);
      const Columns columns = kHasBlocks ? in_shared<Columns>(at + columns_at) : Columns{};
      // A lane's rows of two octets lie together.
      Four<float> rows[Tile::kOctets / 2];
      JQ_UNROLL
      for (int i = 0; kHasBlocks && i < Tile::kOctets / 2; ++i)
        rows[i] = in_shared<Four<float>>(at + rows_at + i * 16 * sizeof(float));
      Weights weights;
      load_weights(at + weights_at, columns, weights);
      __syncwarp();  // A load that the compiler moved later would queue behind the products.
      start_products(at, weights, left != block_stages_, sums);
      const bool ends_block = --left == 0 && kHasBlocks;
      // The first octets are scaled while the others are still being multiplied.
      wait_for_group_products<1>(), sums.pin(0, kGroupOctets);
      if (ends_block) add_block(0, sums, rows, columns, totals);
      wait_for_group_products<0>(), sums.pin(kGroupOctets, kGroupOctets);
      if (ends_block) add_block(kGroupOctets, sums, rows, columns, totals), left = block_stages_;
      __syncwarp();
      if (threadIdx.x % kWarp == 0) arrive(emptied(slot));
    }
  }

 private:
  static constexpr int kCopies = kPanels + 2, kFillers = kWarpGroup / kWarp, kGroupOctets = 8;
  static_assert(Tile::kThreads == 2 * kWarpGroup && Tile::kOctets == 2 * kGroupOctets);

  // The parameters of a lane's two columns.
  struct alignas(kChunkBytes) Columns {
    float scales[2];
    uint32_t centrings[2];
  };
  // What takes a quad of nibbles to centred codes plus 128, so that no byte borrows from the next.
  static JQ_INLINE uint32_t centring(int32_t offset) { return (128 + offset) * 0x01010101u; }

  JQ_INLINE uint32_t filled(int slot) const {
    return shared_ + kBarriersAt + slot * sizeof(uint64_t);
  }
  JQ_INLINE uint32_t emptied(int slot) const { return filled(Tile::kStages + slot); }

  using Weights = uint32_t[kSteps][Tile::kPanels][4];

  static JQ_INLINE void load_weights(uint32_t lines, const Columns& columns, Weights& weights) {
    JQ_UNROLL
    for (int i = 0; i < kSteps * Tile::kPanels; ++i) {
      const int step = i / Tile::kPanels, panel = i % Tile::kPanels;
      load_quads<kBits>(lines + panel * kPanelBytes + step * kStepBytes, weights[step][panel]);
      JQ_UNROLL
      for (int k = 0; k < 4; ++k) {
        uint32_t& quad = weights[step][panel][k];
        if (kHasBlocks && kBits == 4) quad = (quad + columns.centrings[k % 2]) ^ 0x80808080;
        quad = kept(quad);
      }
    }
  }

  // They come in two batches, of kGroupOctets each.
  static JQ_INLINE void start_products(uint32_t codes, const Weights& weights, bool keeps_sums,
                                       LaneSums<Tile, int32_t>& sums) {
    begin_group_products();
    JQ_UNROLL
    for (int octet = 0; octet < Tile::kOctets; octet += kGroupOctets) {
      JQ_UNROLL
      for (int i = 0; i < kSteps * Tile::kPanels; ++i) {
        const int step = i / Tile::kPanels, panel = i % Tile::kPanels;
        add_group_products(sums.parts[panel] + octet, weights[step][panel], codes,
                           step / 2 * kHalfBytes + 8 * octet * kStageDepth + step % 2 * kStepDepth,
                           keeps_sums || step > 0);
      }
      end_group_products();
    }
  }

  static JQ_INLINE void add_block(int first_octet, const LaneSums<Tile, int32_t>& sums,
                                  const Four<float>* rows, const Columns& columns,
                                  LaneSums<Tile, float>& totals) {
    JQ_UNROLL
    for (int i = 0; i < 4 * kGroupOctets; ++i) {
      const int octet = first_octet + i / 4;
      const float scale =
          rows[octet / 2].element[octet % 2 * 2 + i % 2] * columns.scales[i / 2 % 2];
      float& total = totals.parts[0][octet][i % 4];
      total = multiply_add(to_float(sums.parts[0][octet][i % 4]), scale, total);
    }
  }

  const BlockProducts& call_;
  const Work& work_;
  const uint32_t shared_;
  const int stages_, block_stages_;
};

}  // namespace jq::cuda
