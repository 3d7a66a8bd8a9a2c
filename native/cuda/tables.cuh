// Runs an operation from bytes to bytes through tables, which each block makes in shared memory.
#pragma once

#include "cuda/walk.cuh"

namespace jq::cuda {

// For one set of parameters. Each thread makes one entry.
template <class Op, int kCount, class In>
__global__ void __launch_bounds__(kThreads)
    map_by_one_table(const __grid_constant__ Layout layout, const Tiling tiling) {
  static_assert(kThreads == 256);
  __shared__ uint8_t table[kThreads];
  using Words = Vector<uint32_t, 4>;
  ColumnReader<Words> reader(layout.input, tiling.column(), tiling.width);
  int64_t offset;
  const Op op = prepare_at<Op, kCount>(layout, 0, offset);
  table[threadIdx.x] =
      op(widen(static_cast<In>(threadIdx.x)), {layout.range, op.needs_general() != 0});
  __syncthreads();
  reader.for_each([&](int64_t index, Words words) {
    JQ_UNROLL
    for (uint32_t& word : words.element) {
      word = table[word & 255] | table[word >> 8 & 255] << 8 | table[word >> 16 & 255] << 16 |
             uint32_t{table[word >> 24]} << 24;
    }
    static_cast<Words*>(layout.output)[index] = words;
  });
}

constexpr int kStripThreads = 1024, kStripWords = 32, kStripBytes = 4 * kStripWords;

// The array is rows of `strips` strips, and a block takes `depth` rows of one strip, with a table
// for each column of bytes. A lane's four tables lie in its own bank of the shared memory.
template <class Op, int kCount, class In>
__global__ void __launch_bounds__(kStripThreads, 2)
    map_by_strips(const __grid_constant__ Layout layout, unsigned strips, int64_t depth) {
  __shared__ uint8_t tables[256][kStripBytes];
  const int64_t width = int64_t{strips} * kStripWords,
                left = blockIdx.x % strips * int64_t{kStripWords};
  const int64_t top = blockIdx.x / strips * depth, end = (top + depth) * width;
  const int row = threadIdx.x / kStripWords, lane = threadIdx.x % kStripWords;
  using Bytes = Vector<uint8_t, 4>;
  ColumnReader<Bytes> reader(
      layout.input,
      {(top + row) * width + left + lane, end < layout.size / 4 ? end : layout.size / 4},
      width * (kStripThreads / kStripWords));
  const int column = threadIdx.x % kStripBytes;
  int64_t offset;
  const Op op = prepare_at<Op, kCount>(layout, 4 * left + column, offset);
  JQ_ROLLED
  for (int code = threadIdx.x / kStripBytes; code < 256; code += kStripThreads / kStripBytes)
    tables[code][column] =
        op(widen(static_cast<In>(code)), {layout.range, op.needs_general() != 0});
  __syncthreads();
  reader.for_each([&](int64_t index, Bytes bytes) {
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) bytes.element[i] = tables[bytes.element[i]][4 * lane + i];
    static_cast<Bytes*>(layout.output)[index] = bytes;
  });
}

// Returns how many elements it took, which is none unless the tables repay their making.
template <class Op, int kCount, class In>
int64_t map_by_tables(const Call& call) {
  const Layout& layout = call.layout;
  const auto [period, slab] = repetition_of(layout);
  if (slab != layout.size || !can_take_vectors(layout)) return 0;
  if (period == 1) {
    const Tiling tiling = make_tiling(layout, {16, 4}, {});
    if (tiling.covered > 0) {
      map_by_one_table<Op, kCount, In>
          <<<blocks_for(tiling.threads), kThreads, 0, call.stream>>>(layout, tiling);
    }
    return tiling.covered;
  }
  constexpr int64_t kLeastDepth = 1024, kLeastBlocks = 32, kWantedBlocks = 256;
  const int64_t row = std::lcm<int64_t>(period, kStripBytes), rows = divide_up(layout.size, row);
  const int64_t strips = row / kStripBytes;
  const int64_t bands = std::min(rows / kLeastDepth, std::max<int64_t>(kWantedBlocks / strips, 1));
  if (bands * strips < kLeastBlocks) return 0;
  map_by_strips<Op, kCount, In>
      <<<bands * strips, kStripThreads, 0, call.stream>>>(layout, strips, divide_up(rows, bands));
  return layout.size / 4 * 4;
}

}  // namespace jq::cuda
