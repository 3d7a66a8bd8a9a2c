// The main loop of the products in convolve.cu: a thread block takes one tile of the result.
//
// A step is 32 depths, and a stage two steps of rows and of weights in shared memory. Several
// stages are on their way at a time. Where tiles are too few to fill the GPU, the depth is cut into
// slices, each of which has warps and stages of its own.
//
// A line of a panel holds a quad of each column, and that is what a lane gives the tensor cores. So
// packed weights are read as they lie.
#pragma once

#include <algorithm>

#include "cuda/products/api.h"
#include "cuda/products/four.cuh"
#include "cuda/products/instructions.cuh"

namespace jq::cuda {

constexpr int kStepDepth = 32, kStageDepth = 2 * kStepDepth;
constexpr int kChunksPerLine = kLineBytes / kChunkBytes;

// A warp takes kOctets octets of rows, and kPanels panels.
template <int kOctets_, int kPanels_, int kWarpsDown, int kWarpsAcross_, int kSlices_, int kStages_,
          int kBlocksAtOnce_>
struct TileShape {
  static constexpr int kOctets = kOctets_, kPanels = kPanels_, kWarpsAcross = kWarpsAcross_;
  static constexpr int kSlices = kSlices_, kStages = kStages_, kBlocksAtOnce = kBlocksAtOnce_;
  static constexpr int kRows = 8 * kOctets * kWarpsDown,
                       kColumns = kPanelColumns * kPanels * kWarpsAcross;
  static constexpr int kSliceThreads = kWarp * kWarpsDown * kWarpsAcross;
  static constexpr int kThreads = kSliceThreads * kSlices;
  static constexpr bool kSuitsGroups = kOctets % 8 == 0 && kWarpsAcross % 4 == 0;
  static constexpr bool kUsesGroups = kSuitsGroups && kHasWarpGroups;
  // Finished sums lie in shared memory as [slice][row][column]. The gap spreads rows over the
  // banks.
  static constexpr int kSumStride = kColumns + 4, kSumBytes = kSlices * kRows * kSumStride * 4;
  // Of a stage's rows, a thread copies the same chunk in every kRowsAtOnce-th.
  static constexpr int kRowsAtOnce = kSliceThreads / kChunksPerLine;
  static constexpr int kRowsPerThread = kRows / kRowsAtOnce;

  // The shuffle tells the compiler that a whole warp has the same.
  static JQ_INLINE int slice() {
    return kSlices == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / kSliceThreads, 0);
  }
  static JQ_INLINE int thread() { return threadIdx.x % kSliceThreads; }
  static JQ_INLINE int warp_row() {
    return kWarpsDown == 1 ? 0 : thread() / kWarp / kWarpsAcross * 8 * kOctets;
  }
  static JQ_INLINE int warp_panel() { return thread() / kWarp % kWarpsAcross * kPanels; }
  // In each octet and panel, a lane has the sums of two rows and two columns from these on.
  static JQ_INLINE int lane_row() { return warp_row() + threadIdx.x % 4 * 2; }
  static JQ_INLINE int lane_column() { return threadIdx.x % kWarp / 4 * 2; }
  static JQ_INLINE int copied_row(int index) {
    return thread() / kChunksPerLine + index * kRowsAtOnce;
  }
  static JQ_INLINE int copied_chunk() { return thread() % kChunksPerLine; }
};

template <class Tile, class T>
struct LaneSums {
  T parts[Tile::kPanels][Tile::kOctets][4] = {};  // The last index is 2 * column + row.

  // Keeps the compiler from reading the sums before a warp group has written them.
  JQ_INLINE void pin() {
    JQ_UNROLL
    for (int i = 0; i < Tile::kPanels * Tile::kOctets * 4; ++i)
      asm volatile("" : "+r"(parts[i / 4 / Tile::kOctets][i / 4 % Tile::kOctets][i % 4])::"memory");
  }

  // They take the place of the stages.
  JQ_INLINE void spill(uint8_t* shared) const {
    __syncthreads();
    T* const first = reinterpret_cast<T*>(shared) +
                     (Tile::slice() * Tile::kRows + Tile::lane_row()) * Tile::kSumStride +
                     Tile::warp_panel() * kPanelColumns + Tile::lane_column();
    JQ_UNROLL
    for (int i = 0; i < Tile::kPanels * Tile::kOctets * 2; ++i) {
      const int panel = i / 2 / Tile::kOctets, octet = i / 2 % Tile::kOctets, row = i % 2;
      *reinterpret_cast<Vector<T, 2>*>(first + (8 * octet + row) * Tile::kSumStride +
                                       panel * kPanelColumns) = {parts[panel][octet][row],
                                                                 parts[panel][octet][2 + row]};
    }
  }
};

// Adds the slices of four spilled sums, from the first to the last.
template <class Tile, class T>
JQ_INLINE Four<T> sum_slices(const uint8_t* shared, int row, int column) {
  const T* from = reinterpret_cast<const T*>(shared) + row * Tile::kSumStride + column;
  Four<T> sums = *reinterpret_cast<const Four<T>*>(from);
  JQ_UNROLL
  for (int slice = 1; slice < Tile::kSlices; ++slice) {
    const auto more =
        *reinterpret_cast<const Four<T>*>(from + slice * Tile::kRows * Tile::kSumStride);
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) sums.element[i] += more.element[i];
  }
  return sums;
}

// Where a stage has a chunk of a row. The order within a row varies, so that a load meets no bank
// twice.
JQ_INLINE int row_chunk_at(int row, int chunk) {
  return row * kStageDepth + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
}

// Loads two quads of two columns, as `add_products` takes them.
JQ_INLINE void load_quads(uint32_t at, uint32_t (&weights)[4]) {
  const uint2 first = in_shared<uint2>(at), second = in_shared<uint2>(at + 4 * kLineBytes);
  weights[0] = first.x, weights[1] = first.y, weights[2] = second.x, weights[3] = second.y;
}

// The panels of a tile's columns.
struct TilePanels {
  const uint8_t* first;
  int count, lines, lines_apart;  // The stride also counts a panel's line of column sums.
};

// A `Source` has
//
//   void start();                       before it reads anything
//   void copy(uint32_t stage);          for each stage in turn: its rows, at least
//   void look_at(uint32_t stage);       once this thread's copies have come
template <class Tile, class Source>
class TileLoop {
 public:
  static constexpr int kStepLines = kStepDepth / kQuad, kStageLines = 2 * kStepLines;
  static constexpr int kRowBytes = Tile::kRows * kStageDepth,
                       kPanelBytes = kStageLines * kLineBytes;
  static constexpr int kWeightBytes = Tile::kColumns / kPanelColumns * kPanelBytes;
  static constexpr int kStageBytes =
      round_up(kRowBytes + kWeightBytes, Tile::kSuitsGroups ? 512 : 128);
  static constexpr int kBytes =
      std::max(Tile::kSlices * Tile::kStages * kStageBytes, Tile::kSumBytes);

  JQ_INLINE TileLoop(Source& source, TilePanels panels, int first_step, int end_step)
      : source_(source),
        steps_(end_step - first_step),
        lines_left_(::min(panels.lines, end_step * kStepLines) - first_step * kStepLines),
        weights_(panels.first + first_step * kStepLines * kLineBytes) {
    JQ_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const int panel = ::min(copied_line(i) / kStageLines, panels.count - 1);
      offsets_[i] = kept((panel * panels.lines_apart + copied_line(i) % kStageLines) * kLineBytes +
                         Tile::copied_chunk() * kChunkBytes);
    }
    const int lane = threadIdx.x % kWarp;
    copy_to_ = kept(weight_chunk_at(copied_line(0), Tile::copied_chunk()));
    weights_at_ = kept(Tile::warp_panel() * kPanelBytes + weight_chunk_at(lane % 4, lane / 8) +
                       lane / 4 % 2 * 2 * kQuad);
    rows_at_ = kept(Tile::kUsesGroups
                        ? Tile::warp_row() * kStageDepth
                        : row_chunk_at(Tile::warp_row() + (lane / 16 * 8 + lane % 8) % Tile::kRows,
                                       lane / 8 % 2));
  }

  // Adds the products of this slice's steps.
  JQ_INLINE void run(uint8_t* shared, LaneSums<Tile, int32_t>& sums) {
    // A warp group may still be reading the stage before the current one.
    constexpr int kAhead = Tile::kStages - 1 - Tile::kUsesGroups;
    const int slice = Tile::slice();
    const uint32_t first = kept(shared_address(shared) + slice * Tile::kStages * kStageBytes);
    const auto after = [&](uint32_t stage) {
      return stage == first + (Tile::kStages - 1) * kStageBytes ? first : stage + kStageBytes;
    };
    JQ_ROLLED
    for (int i = 0; i < kAhead; ++i) copy_weights(first + i * kStageBytes);
    source_.start();
    uint32_t filled = first, used = first;
    JQ_ROLLED
    for (int i = 0; i < kAhead; ++i, filled += kStageBytes) {
      if (2 * i < steps_) source_.copy(filled);
      end_copy_group();
    }
    uint32_t weights[2][Tile::kPanels][4];
    JQ_ROLLED
    for (int left = steps_; left > 0; left -= 2, filled = after(filled), used = after(used)) {
      wait_for_copy_groups<kAhead - 1>();
      source_.look_at(used);
      if (Tile::kUsesGroups) show_stores_to_warp_group();
      Tile::kSliceThreads == kWarp ? __syncwarp() : synchronize_group<Tile::kSliceThreads>(slice);
      multiply(used, 0, weights[0], sums);
      if (left > 2 * kAhead) copy_weights(filled), source_.copy(filled);
      end_copy_group();
      if (left == 1) break;
      multiply(used, 1, weights[1], sums);
    }
    wait_for_copy_groups<0>();
    settle(sums);
  }

 private:
  static constexpr int kCopies = kWeightBytes / (Tile::kSliceThreads * kChunkBytes);
  static_assert(kWeightBytes % (Tile::kSliceThreads * kChunkBytes) == 0);

  // It counts through the lines of all the stage's panels.
  static JQ_INLINE int copied_line(int index) { return Tile::copied_row(index); }

  // Every other pair of lines has its halves swapped, so that a load meets no bank twice.
  static JQ_INLINE int weight_chunk_at(int line, int chunk) {
    return kRowBytes + line * kLineBytes + (chunk ^ (line & 2)) * kChunkBytes;
  }

  // Lines past the end keep what they held, which meets only zeros.
  JQ_INLINE void copy_weights(uint32_t stage) {
    JQ_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      copy_chunk(stage + copy_to_ + i * Tile::kRowsAtOnce * kLineBytes, weights_ + offsets_[i],
                 copied_line(i) % kStageLines < lines_left_);
    }
    weights_ += kPanelBytes, lines_left_ -= kStageLines;
  }

  static JQ_INLINE void settle(LaneSums<Tile, int32_t>& sums) {
    if (!Tile::kUsesGroups) return;
    wait_for_group_products<0>();
    sums.pin();
  }

  JQ_INLINE void load_weights(uint32_t stage, int half,
                              uint32_t (&weights)[Tile::kPanels][4]) const {
    JQ_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      load_quads(stage + weights_at_ + panel * kPanelBytes + half * kStepLines * kLineBytes,
                 weights[panel]);
    }
  }

  JQ_INLINE void multiply(uint32_t stage, int half, uint32_t (&weights)[Tile::kPanels][4],
                          LaneSums<Tile, int32_t>& sums) {
    if constexpr (Tile::kUsesGroups) {
      wait_for_group_products<1>();  // Those of the step before last had these registers.
      load_weights(stage, half, weights);
      begin_group_products();
      JQ_UNROLL
      for (int i = 0; i < Tile::kPanels * Tile::kOctets; i += 8) {
        const int panel = i / Tile::kOctets, octet = i % Tile::kOctets;
        add_group_products(sums.parts[panel] + octet, weights[panel], stage + rows_at_,
                           8 * octet * kStageDepth + half * kStepDepth);
      }
      end_group_products();
    } else {
      load_weights(stage, half, weights);
      JQ_UNROLL
      for (int octet = 0; octet < Tile::kOctets; octet += 2) {
        uint32_t rows[4];
        load_rows(rows, stage + (rows_at_ ^ half * kStepDepth) + 8 * octet * kStageDepth);
        JQ_UNROLL
        for (int i = 0; i < 2 * Tile::kPanels; ++i) {
          if (octet + i % 2 < Tile::kOctets)
            add_products(sums.parts[i / 2][octet + i % 2], weights[i / 2], rows + i % 2 * 2);
        }
      }
    }
  }

  Source& source_;
  const int steps_;
  int lines_left_;
  const uint8_t* weights_;
  uint32_t offsets_[kCopies], copy_to_, weights_at_, rows_at_;
};

}  // namespace jq::cuda
