// Multiplies rows of bfloat16 by packed weights, which are expanded in registers on their way to
// the tensor cores. The order of the sums depends only on the shapes and the launch.
#include "cuda/products/expand.cuh"
#include "cuda/products/gpu.h"

namespace jq::cuda {
namespace {

constexpr int kStages = 3;

__host__ __device__ constexpr int most_warps(int row_octets) { return row_octets > 2 ? 8 : 16; }

// Multiplies a quad of two columns, in each lane, by that quad of the row that the lane gives. Lane
// 4 * g + t gets the sums of the rows 2 * t and 2 * t + 1, for one column and then for the other.
JQ_INLINE void add_quads(float (&sums)[4], const uint32_t* first, const uint32_t* second,
                         uint32_t x, uint32_t y) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(first[0]), "r"(second[0]), "r"(first[1]), "r"(second[1]), "r"(x), "r"(y));
}

// A tile has 8 * kRowOctets rows. Its warps share them through shared memory, unless they are few.
template <class Weights, int kRowOctets>
__global__ void __launch_bounds__(most_warps(kRowOctets) * kWarp, 1)
    multiply_strips(const __grid_constant__ WeightProducts call) {
  extern __shared__ __align__(16) uint8_t shared[];
  constexpr int kRows = 8 * kRowOctets;
  let_next_kernel_start();
  // Tiles of the same columns follow each other, so that their weights come from memory once.
  const int width = call.warps_across * kStripColumns;
  const unsigned down = (call.rows + kRows - 1) / kRows;
  int tile = blockIdx.x / down, index = 0;
  const auto tiles = [&] { return (call.each[index].columns + width - 1) / width; };
  for (; tile >= tiles(); ++index) tile -= tiles();
  const WeightProduct& product = call.each[index];
  const int first_row = blockIdx.x % down * kRows, rows = min(kRows, call.rows - first_row);
  const int batch = blockIdx.y, part = blockIdx.z, slice = threadIdx.z, lane = threadIdx.x;
  const int own_column = threadIdx.y * kStripColumns + lane / 4 * 4;
  const int panels = (product.columns + kPanelColumns - 1) / kPanelColumns;
  wait_for_last_kernel();
  const int64_t choice =
      product.count == 1 ? 0 : clamp(product.choices[batch], 0, product.count - 1);
  const Weights weights(
      product.matrices, call.blocks,
      choice * panels + min((tile * width + own_column) / kPanelColumns, panels - 1));

  // The slices take a part's steps in turn.
  const int octets = call.depth / kOctet, steps = (octets + kStepOctets - 1) / kStepOctets;
  const int first_step = steps * part / call.parts + slice, end = steps * (part + 1) / call.parts;
  const uint4* const input =
      static_cast<const uint4*>(call.input) +
      (int64_t{call.shares_rows ? 0 : batch} * call.rows + first_row) * octets;
  const uint32_t stages = shared_address(shared) + slice * kStages * kRows * kStepStride;
  const auto copy_rows = [&](int step, int stage) {
    if constexpr (kRowOctets > 1) {
      const int thread = threadIdx.y * kWarp + lane, own = thread % kStepOctets,
                octet = step * kStepOctets + own;
      for (int row = thread / kStepOctets; step < end && row < rows; row += 2 * call.warps_across)
        copy_chunk_or_zeros(stages + (stage * kRows + row) * kStepStride + octet_at(own),
                            input + row * octets + min(octet, octets - 1), octet < octets);
      end_copy_group();
    }
  };

  typename Weights::Loaded loaded[2];
  loaded[0] = weights.load(first_step);
  JQ_UNROLL
  for (int i = 0; i < kStages - 1; ++i) copy_rows(first_step + i * call.slices, i);
  float sums[kRowOctets][2][4] = {};
  int stage = 0;
  const auto multiply = [&](int step, const typename Weights::Loaded& own,
                            typename Weights::Loaded& next) {
    if (step + call.slices < end) next = weights.load(step + call.slices);
    uint4 few[kLaneOctets] = {};
    if constexpr (kRowOctets == 1) {
      JQ_UNROLL
      for (int i = 0; i < kLaneOctets; ++i) {
        const int octet = step * kStepOctets + lane % 4 * kLaneOctets + i;
        if (lane / 4 < rows && octet < octets) few[i] = __ldg(input + lane / 4 * octets + octet);
      }
    } else {
      wait_for_copy_groups<kStages - 2>();
      asm volatile("bar.sync %0, %1;" ::"r"(slice + 1), "r"(call.warps_across * kWarp) : "memory");
      copy_rows(step + (kStages - 1) * call.slices, stage == 0 ? kStages - 1 : stage - 1);
    }
    // The rows past the last hold anything, but spoil only their own sums.
    const uint32_t at = stages + (stage * kRows + lane / 4) * kStepStride + lane % 4 * kChunkBytes;
    weights.expand(own, [&](int octet, const uint32_t (&pairs)[4][4]) {
      JQ_UNROLL
      for (int i = 0; i < kRowOctets; ++i) {
        const uint4 x = kRowOctets == 1
                            ? few[octet]
                            : in_shared<uint4>(at + 8 * i * kStepStride + octet_at(octet));
        JQ_UNROLL
        for (int k = 0; k < 2; ++k) add_quads(sums[i][k], pairs[2 * k], pairs[2 * k + 1], x.x, x.y);
        JQ_UNROLL
        for (int k = 0; k < 2; ++k)
          add_quads(sums[i][k], pairs[2 * k] + 2, pairs[2 * k + 1] + 2, x.z, x.w);
      }
    });
    stage = stage == kStages - 1 ? 0 : stage + 1;
  };
  JQ_ROLLED
  for (int step = first_step; step < end; step += 2 * call.slices) {
    multiply(step, loaded[0], loaded[1]);
    if (step + call.slices >= end) break;
    multiply(step + call.slices, loaded[1], loaded[0]);
  }

  // The sums take the place of the stages, as [slice][row][column], and the slices are added up.
  if constexpr (kRowOctets > 1) __syncthreads();
  const int stride = width / 4 + 1;
  auto* const spilled = reinterpret_cast<Four<float>*>(shared);
  JQ_UNROLL
  for (int i = 0; i < 2 * kRowOctets; ++i) {
    const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
    const auto& own = sums[i / 2];
    if (row < rows)
      spilled[(slice * kRows + row) * stride + own_column / 4] = {own[0][i % 2], own[0][2 + i % 2],
                                                                  own[1][i % 2], own[1][2 + i % 2]};
  }
  __syncthreads();
  const int thread = (slice * call.warps_across + threadIdx.y) * kWarp + lane;
  const int four = thread % (width / 4), column = tile * width + 4 * four;
  const int64_t first = (int64_t{part} * call.batches + batch) * call.rows + first_row;
  for (int row = thread / (width / 4); row < rows && column < product.columns;
       row += 4 * call.slices) {
    Four<float> total = spilled[row * stride + four];
    _Pragma("unroll 4") for (int other = 1; other < call.slices; ++other) {
      const Four<float> more = spilled[(other * kRows + row) * stride + four];
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) total.element[i] += more.element[i];
    }
    store_floats(call.output_type, product.output, (first + row) * product.columns + column,
                 product.columns, product.columns - column, total);
  }
}

template <class Weights, int kRowOctets>
void launch(const WeightProducts& call, cudaStream_t stream) {
  constexpr int kRows = 8 * kRowOctets, kHopper = 90;
  const int width = call.warps_across * kStripColumns;
  require(call.warps_across * call.slices <= most_warps(kRowOctets) &&
              (kRowOctets == 1 || call.slices <= 8),
          "a thread block has too many warps");
  const int bytes =
      call.slices * kRows * std::max(kRowOctets > 1 ? kStages * kStepStride : 0, (width + 4) * 4);
  int64_t tiles = 0;
  for (int i = 0; i < call.products; ++i) tiles += divide_up(call.each[i].columns, width);
  const auto kernel = multiply_strips<Weights, kRowOctets>;
  cudaFuncAttributes compiled = {};
  cudaFuncGetAttributes(&compiled, kernel);
  if (bytes > compiled.maxDynamicSharedSizeBytes)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Gpu().shared_bytes);
  // Code that was compiled for Hopper may start while the kernel before it ends.
  cudaLaunchAttribute starts_early = {};
  starts_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  starts_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t options = {
      dim3(tiles * divide_up(call.rows, kRows), call.batches, call.parts),
      dim3(kWarp, call.warps_across, call.slices),
      static_cast<size_t>(bytes),
      stream,
      &starts_early,
      compiled.ptxVersion >= kHopper};
  cudaLaunchKernelEx(&options, kernel, call);
}

}  // namespace

void multiply_weights(const WeightProducts& call, cudaStream_t stream) {
  with_expander(call.blocks, [&](auto* kind) {
    using Weights = std::remove_pointer_t<decltype(kind)>;
    (call.rows <= 8    ? launch<Weights, 1>
     : call.rows <= 16 ? launch<Weights, 2>
                       : launch<Weights, 8>)(call, stream);
  });
}

}  // namespace jq::cuda
