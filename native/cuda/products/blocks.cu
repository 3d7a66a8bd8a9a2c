// Float rows times weights in blocks. One kernel quantizes the rows, and the next multiplies them.
#include "cuda/products/block_source.cuh"
#include "cuda/products/gpu.h"
#include "cuda/products/pipeline.cuh"
#include "cuda/products/rows.cuh"

namespace jq::cuda {
namespace {

// Stores a tile's results. They are the totals, or the sums of the only block.
template <int kBits, bool kHasBlocks, class Tile>
JQ_INLINE void finish(const BlockProducts& call, const Work& work, uint8_t* shared,
                      const LaneSums<Tile, int32_t>& sums, const LaneSums<Tile, float>& totals) {
  constexpr int kAcross = Tile::kColumns / 4;
  const BlockMatrices& matrices = work.matrices;
  const int own = threadIdx.x % kAcross * 4, left = matrices.columns - work.column - own;
  Four<float> bias = {};
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (matrices.bias && i < left) bias.element[i] = matrices.bias[work.column + own + i];
  }
  StoredParameters<4> stored;
  if (!kHasBlocks && left > 0)
    stored = work.parameters(own / kPanelColumns, 0, 1).load<4>(own % kPanelColumns);
  kHasBlocks ? totals.spill(shared) : sums.spill(shared);
  __syncthreads();

  const ColumnParameters<4> columns = stored.decode<kBits>(matrices.scale_type);
  const int rows = left > 0 ? min(Tile::kRows, call.rows - work.row) : 0;
  _Pragma("unroll 4") for (int row = threadIdx.x / kAcross; row < rows;
                           row += Tile::kThreads / kAcross) {
    Four<float> results;
    if constexpr (kHasBlocks) {
      results = sum_slices<Tile, float>(shared, row, own);
    } else {
      const Four<uint32_t> whole = sum_slices<Tile, uint32_t>(shared, row, own);
      const int2 of_row = work.row_blocks[row];
      JQ_UNROLL
      for (int i = 0; i < 4; ++i)
        results.element[i] = centred(whole.element[i], columns.offsets[i], of_row) *
                             (bit_cast<float>(of_row.x) * columns.scales[i]);
    }
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) results.element[i] += bias.element[i];
    const int64_t at =
        (int64_t{work.batch} * call.rows + work.row + row) * matrices.columns + work.column + own;
    store_floats(call.output_type, matrices.output, at, matrices.columns, left, results);
  }
}

template <class Tile, int kBits, bool kHasBlocks>
using Loop = TileLoop<Tile, kBits, BlockSource<Tile, kBits, kHasBlocks>>;

template <class Tile, int kBits, bool kHasBlocks>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    multiply_tile(const __grid_constant__ BlockProducts call) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Work work = find_work<Tile>(call);
  const BlockMatrices& matrices = work.matrices;
  const TilePanels panels = {
      matrices.panels + work.panel * matrices.lines * kLineBytes, work.panels_left(),
      static_cast<int>(call.blocks.count * call.blocks.octets * kBits / 4), matrices.lines};
  const Slice slice = find_slice<Tile, kHasBlocks>(call);
  BlockSource<Tile, kBits, kHasBlocks> source(call, work, slice);
  LaneSums<Tile, int32_t> sums;
  Loop<Tile, kBits, kHasBlocks>(source, panels, slice.first, slice.end).run(shared, sums);
  finish<kBits, kHasBlocks>(call, work, shared, sums, source.totals);
}

// A further warp group only copies, and leaves most of its registers to the others.
template <class Tile, int kBits, bool kHasBlocks>
__global__ void __launch_bounds__(Tile::kThreads + kWarpGroup, 1)
    multiply_in_pipeline(const __grid_constant__ BlockProducts call) {
  if constexpr (kHasWarpGroups) {
    extern __shared__ __align__(1024) uint8_t shared[];
    const Work work = find_work<Tile>(call);
    const Pipeline<Tile, kBits, kHasBlocks> pipeline(call, work, shared);
    if (threadIdx.x >= Tile::kThreads) {
      give_up_registers<56>();
      pipeline.fill(threadIdx.x % kWarpGroup / kWarp, threadIdx.x % kWarp);
    } else {
      take_registers<224>();
      LaneSums<Tile, int32_t> sums;
      LaneSums<Tile, float> totals;
      pipeline.multiply(sums, totals);
      finish<kBits, kHasBlocks>(call, work, shared, sums, totals);
    }
  }
}

template <class Tile>
int64_t count_tiles(const BlockProducts& call) {
  int64_t strips = 0;
  for (int i = 0; i < call.products; ++i)
    strips += divide_up(call.matrices[i].columns, Tile::kColumns);
  return strips * divide_up(call.rows, Tile::kRows);
}

using Kernel = void (*)(BlockProducts);

constexpr int kHopper = 90;

// The architecture of a kernel's code, which may be older than the GPU.
int compiled_for(Kernel kernel) {
  cudaFuncAttributes compiled = {};
  cudaFuncGetAttributes(&compiled, kernel);
  return compiled.ptxVersion;
}

void launch(Kernel kernel, int64_t tiles, int threads, int bytes, const BlockProducts& call,
            cudaStream_t stream) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  // Code that was compiled for Hopper waits for its rows, and fetches weights until then.
  cudaLaunchAttribute starts_early = {};
  starts_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  starts_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t options = {dim3(tiles, call.batches),
                                      dim3(threads),
                                      static_cast<size_t>(bytes),
                                      stream,
                                      &starts_early,
                                      compiled_for(kernel) >= kHopper};
  cudaLaunchKernelEx(&options, kernel, call);
}

template <class Tile, int kBits, bool kHasBlocks>
void launch_tiles(const BlockProducts& call, cudaStream_t stream) {
  launch_quantize_rows(call, false, stream);
  launch(multiply_tile<Tile, kBits, kHasBlocks>, count_tiles<Tile>(call), Tile::kThreads,
         Loop<Tile, kBits, kHasBlocks>::kBytes, call, stream);
}

template <class Tile, int kBits, bool kHasBlocks>
void launch_pipeline(const BlockProducts& call, cudaStream_t stream) {
  launch_quantize_rows(call, true, stream);
  launch(multiply_in_pipeline<Tile, kBits, kHasBlocks>, count_tiles<Tile>(call),
         Tile::kThreads + kWarpGroup, Pipeline<Tile, kBits, kHasBlocks>::kBytes, call, stream);
}

template <int kBits, bool kHasBlocks>
void launch_best(const BlockProducts& call, cudaStream_t stream) {
  // 8 or 16 rows by 32 columns in eight slices, 64 by 64 in four, and 128 by 128.
  using Fewest = TileShape<1, 2, 1, 1, 8, 4, 2>;
  using Few = TileShape<2, 2, 1, 1, 8, kBits == 4 || !kHasBlocks ? 4 : 3, 2>;
  using Some = TileShape<8, 1, 1, 4, 4, kHasBlocks ? 4 : 5, 1>;
  using Many = TileShape<16, 1, 1, 8, 1, 5, 1>;
  // The pipeline has the same, and without totals to keep it has the registers for twice the
  // columns.
  using Piped = TileShape<16, 1, 1, 8, 1, 4, 1>;
  using Widest = TileShape<16, kHasBlocks ? 1 : 2, 1, 8, 1, 4, 1>;
  static_assert(
      std::max({Loop<Fewest, kBits, kHasBlocks>::kBytes, Loop<Few, kBits, kHasBlocks>::kBytes,
                Loop<Many, kBits, kHasBlocks>::kBytes}) <= kLeastSharedBytes);
  const Gpu gpu;
  const int64_t many = count_tiles<Many>(call) * call.batches;
  if (call.rows <= Fewest::kRows) {
    launch_tiles<Fewest, kBits, kHasBlocks>(call, stream);
  } else if (call.rows <= Few::kRows ||
             2 * count_tiles<Some>(call) * call.batches < gpu.multiprocessors) {
    launch_tiles<Few, kBits, kHasBlocks>(call, stream);
  } else if (Loop<Some, kBits, kHasBlocks>::kBytes <= gpu.shared_bytes &&
             (call.rows <= Some::kRows || 2 * many < gpu.multiprocessors)) {
    launch_tiles<Some, kBits, kHasBlocks>(call, stream);
  } else if (compiled_for(multiply_in_pipeline<Piped, kBits, kHasBlocks>) != kHopper ||
             !Pipeline<Piped, kBits, kHasBlocks>::serves(call)) {
    launch_tiles<Many, kBits, kHasBlocks>(call, stream);
  } else if (many > gpu.multiprocessors) {
    launch_pipeline<Widest, kBits, kHasBlocks>(call, stream);
  } else {
    launch_pipeline<Piped, kBits, kHasBlocks>(call, stream);
  }
}

}  // namespace

void multiply_blocks(const BlockProducts& call, cudaStream_t stream) {
  const bool has_blocks = call.blocks.count > 1;
  (call.blocks.bits == 4 ? has_blocks ? launch_best<4, true> : launch_best<4, false>
   : has_blocks          ? launch_best<8, true>
                         : launch_best<8, false>)(call, stream);
}

}  // namespace jq::cuda
