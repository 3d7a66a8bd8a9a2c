// Multiplies rows of bfloat16 by packed weights, which are expanded in registers on their way to
// the tensor cores. The order of the sums depends only on the shapes and the launch.
#include "cuda/products/expand.cuh"
#include "cuda/products/gpu.h"
#include "cuda/products/group_rows.cuh"

namespace jq::cuda {
namespace {

// So many steps of a warp's weights are on their way at a time.
template <class Weights>
__host__ __device__ constexpr int stages_of() {
  return Weights::kLines == 4 ? 3 : 2;
}

// What the host works out for all thread blocks.
struct Grid {
  int down, first_tiles[kMaxProducts], part_steps;
  int stage_rows, weight_bytes, slice_bytes;
};

__host__ __device__ constexpr int most_warps(int row_octets) { return row_octets > 2 ? 8 : 16; }
__host__ __device__ constexpr bool are_in_groups(int row_octets) {
  return kHasWarpGroups && 8 * row_octets == kGroupRows;
}

// Multiplies a quad of two columns, in each lane, by that quad of the row that the lane gives. Lane
// 4 * g + t gets the sums of the rows 2 * t and 2 * t + 1, for one column and then for the other.
JQ_INLINE void add_quads(float (&sums)[4], const uint32_t* first, const uint32_t* second,
                         uint32_t x, uint32_t y) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(first[0]), "r"(second[0]), "r"(first[1]), "r"(second[1]), "r"(x), "r"(y));
}

// A tile has 8 * kRowOctets rows. In shared memory, each slice has stages of them, and each warp
// stages of weights.
template <class Weights, int kRowOctets>
__global__ void __launch_bounds__(
    (most_warps(kRowOctets) + (are_in_groups(kRowOctets) ? kCarryingWarps : 0)) * kWarp, 1)
    multiply_strips(const __grid_constant__ WeightProducts call, const Grid grid) {
  extern __shared__ __align__(256) uint8_t shared[];
  constexpr int kRows = 8 * kRowOctets, kStages = stages_of<Weights>();
  constexpr bool kInGroups = are_in_groups(kRowOctets);
  // Tiles of the same columns follow each other, so that their weights come from memory once.
  const int width = call.warps_across * kStripColumns;
  int tile = grid.down == 1 ? blockIdx.x : blockIdx.x / grid.down, index = 0;
  const int first_row = (blockIdx.x - tile * grid.down) * kRows,
            rows = min(kRows, call.rows - first_row);
  JQ_UNROLL
  for (int i = 1; i < kMaxProducts; ++i) index += tile >= grid.first_tiles[i];
  WeightProduct product = call.each[0];
  int first_tile = 0;
  JQ_UNROLL
  for (int i = 1; i < kMaxProducts; ++i) {
    if (index == i) product = call.each[i], first_tile = grid.first_tiles[i];
  }
  tile -= first_tile;
  const int batch = blockIdx.y, part = blockIdx.z, slice = threadIdx.z, lane = threadIdx.x;
  const int own_column = threadIdx.y * kStripColumns + lane / 4 * 4;
  const int panels = (product.columns + kPanelColumns - 1) / kPanelColumns;
  const int64_t choice =
      product.count == 1 ? 0 : clamp(product.choices[batch], 0, product.count - 1);
  const int panel = min(
      (tile * width + static_cast<int>(threadIdx.y) * kStripColumns) / kPanelColumns, panels - 1);
  const Weights weights(product.matrices, call.blocks, choice * panels + panel,
                        panel == panels - 1);

  // The slices take a part's steps in turn.
  const int octets = call.depth / kOctet, first_step = part * grid.part_steps + slice;
  const int end = min((octets + kStepOctets - 1) / kStepOctets, (part + 1) * grid.part_steps);
  const uint4* const input =
      static_cast<const uint4*>(call.input) +
      (int64_t{call.shares_rows ? 0 : batch} * call.rows + first_row) * octets;
  const uint32_t row_bytes = grid.stage_rows * kStepBytes;
  const uint32_t row_stages = shared_address(shared) + slice * grid.slice_bytes;
  if (kInGroups && threadIdx.y >= kGroupWarps)
    return GroupRows::carry<kStages + 1>(input, rows, octets, first_step, end, row_stages);
  const uint32_t weight_stages =
      row_stages + (kStages + 1) * row_bytes + threadIdx.y * kStages * grid.weight_bytes;
  const int thread_of_slice = threadIdx.y * kWarp + lane,
            copied_row = thread_of_slice / kStepOctets;
  const int copied_octet = thread_of_slice % kStepOctets, rows_apart = 2 * call.warps_across;
  const uint32_t copy_to =
      kept(row_stages + copied_row * kStepBytes + octet_at(copied_octet, copied_row));
  const uint4* const copy_from = kept(input + copied_row * octets);
  const auto copy = [&](int step, int row_stage, int weight_stage) {
    if (step < end) {
      weights.copy(step, weight_stages + weight_stage * grid.weight_bytes);
      const int octet = step * kStepOctets + copied_octet;
      const uint4* from = copy_from + min(octet, octets - 1);
      uint32_t to = copy_to + row_stage * row_bytes;
      JQ_ROLLED
      for (int row = copied_row; row < rows && !kInGroups;
           row += rows_apart, to += rows_apart * kStepBytes, from += rows_apart * octets)
        copy_chunk_or_zeros(to, from, octet < octets);
    }
    end_copy_group();
  };

  JQ_ROLLED
  for (int i = 0; i < kStages; ++i) copy(first_step + i * call.slices, i, i);
  float sums[kRowOctets][2][4] = {};
  // The rows past the last hold anything, but spoil only their own sums.
  const int own_row = min(lane / 4, rows - 1);
  const uint32_t own_rows =
      kept(row_stages + own_row * kStepBytes + octet_at(lane % 4 * kLaneOctets, own_row));
  JQ_ROLLED
  for (int step = first_step, row_stage = 0, weight_stage = 0; step < end; step += call.slices) {
    wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    const auto loaded = weights.read(weight_stages + weight_stage * grid.weight_bytes);
    if constexpr (kInGroups) {
      GroupRows::meet();
    } else if (call.warps_across == 1) {
      __syncwarp();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(slice + 1), "r"(call.warps_across * kWarp) : "memory");
    }
    const auto copy_ahead = [&] {
      copy(step + kStages * call.slices, row_stage == 0 ? kStages : row_stage - 1, weight_stage);
    };
    if constexpr (kInGroups) {
      // The copies are made while the tensor cores have work.
      weights.expand(loaded, [&](int octet, const uint32_t (&pairs)[4][4]) {
        GroupRows::multiply(sums, pairs, row_stages + row_stage * row_bytes, octet);
        if (octet == 1) copy_ahead();
      });
    } else {
      copy_ahead();
      const uint32_t at = own_rows + row_stage * row_bytes;
      weights.expand(loaded, [&](int octet, const uint32_t (&pairs)[4][4]) {
        JQ_UNROLL
        for (int i = 0; i < kRowOctets; ++i) {
          const uint4 x = in_shared<uint4>((at ^ octet * kChunkBytes) + 8 * i * kStepBytes);
          JQ_UNROLL
          for (int k = 0; k < 2; ++k)
            add_quads(sums[i][k], pairs[2 * k], pairs[2 * k + 1], x.x, x.y);
          JQ_UNROLL
          for (int k = 0; k < 2; ++k)
            add_quads(sums[i][k], pairs[2 * k] + 2, pairs[2 * k + 1] + 2, x.z, x.w);
        }
      });
    }
    row_stage = row_stage == kStages ? 0 : row_stage + 1;
    weight_stage = weight_stage == kStages - 1 ? 0 : weight_stage + 1;
  }

  if constexpr (kInGroups) GroupRows::finish(sums);

  const int64_t first = (int64_t{part} * call.batches + batch) * call.rows + first_row;
  const auto store = [&](int row, int column, const Four<float>& total) {
    store_floats(call.output_type, product.output, (first + row) * product.columns + column,
                 product.columns, product.columns - column, total);
  };
  const auto for_each_row = [&](auto visit) {
    JQ_UNROLL
    for (int i = 0; i < 2 * kRowOctets; ++i) {
      const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const auto& own = sums[i / 2];
      if (row < rows)
        visit(row, Four<float>{own[0][i % 2], own[0][2 + i % 2], own[1][i % 2], own[1][2 + i % 2]});
    }
  };
  if constexpr (kRows == kGroupRows) {  // There is only one slice.
    const int column = tile * width + own_column;
    if (column < product.columns)
      for_each_row([&](int row, const Four<float>& total) { store(row, column, total); });
    return;
  }

  // The sums take the place of the stages, as [slice][row][column], and the slices are added up.
  __syncthreads();
  const int stride = width / 4 + 1;
  auto* const spilled = reinterpret_cast<Four<float>*>(shared);
  for_each_row([&](int row, const Four<float>& total) {
    spilled[(slice * grid.stage_rows + row) * stride + own_column / 4] = total;
  });
  __syncthreads();
  const int thread = (slice * call.warps_across + threadIdx.y) * kWarp + lane;
  const int four = thread % (width / 4), column = tile * width + 4 * four;
  for (int row = thread / (width / 4); row < rows && column < product.columns;
       row += 4 * call.slices) {
    Four<float> total = spilled[row * stride + four];
    _Pragma("unroll 4") for (int other = 1; other < call.slices; ++other) {
      const Four<float> more = spilled[(other * grid.stage_rows + row) * stride + four];
      JQ_UNROLL
      for (int i = 0; i < 4; ++i) total.element[i] += more.element[i];
    }
    store(row, column, total);
  }
}

template <class Weights, int kRowOctets>
void launch(WeightProducts call, cudaStream_t stream) {
  constexpr int kRows = 8 * kRowOctets, kStages = stages_of<Weights>(), kMostBarriers = 15;
  require(call.warps_across * call.slices <= most_warps(kRowOctets) &&
              (call.warps_across == 1 || call.slices <= kMostBarriers),
          "a thread block has too many warps");
  // Hopper needs this shape, and has the shared memory to keep it.
  require(kRows < kGroupRows || (call.warps_across == kGroupWarps && call.slices == 1),
          "for more than 16 rows, a thread block must have 8 warps side by side");
  Grid grid = {};
  grid.down = divide_up(call.rows, kRows), grid.stage_rows = kRowOctets == 1 ? call.rows : kRows;
  grid.part_steps = divide_up(divide_up(call.depth, kStepOctets * kOctet), call.parts);
  for (int i = 0; i < call.products; ++i)
    grid.weight_bytes =
        std::max(grid.weight_bytes, Weights::stage_bytes(call.each[i].matrices, call.blocks));
  // A thread block gets fewer warps where its stages would not fit in shared memory.
  const int most_bytes = Gpu().shared_bytes;
  const auto count_bytes = [&] {
    grid.slice_bytes = (kStages + 1) * grid.stage_rows * kStepBytes +
                       call.warps_across * kStages * grid.weight_bytes;
    return call.slices * std::max(grid.slice_bytes,
                                  grid.stage_rows * (call.warps_across * kStripColumns + 4) * 4);
  };
  while (count_bytes() > most_bytes && call.slices * call.warps_across > 1)
    (call.slices > 1 ? call.slices : call.warps_across) /= 2;
  int tiles = 0;
  for (int i = 0; i < kMaxProducts; ++i) {
    grid.first_tiles[i] = tiles;
    tiles +=
        i < call.products ? divide_up(call.each[i].columns, call.warps_across * kStripColumns) : 0;
  }
  const auto kernel = multiply_strips<Weights, kRowOctets>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes);
  dim3 blocks(tiles * grid.down, call.batches, call.parts),
      threads(kWarp, call.warps_across, call.slices);
  if constexpr (kRows ==
                kGroupRows) {  // Only the code for this GPU knows if it has carrying warps.
    cudaFuncAttributes attributes = {};
    cudaFuncGetAttributes(&attributes, kernel);
    if (attributes.maxThreadsPerBlock > kGroupWarps * kWarp) threads.y += kCarryingWarps;
  }
  kernel<<<blocks, threads, count_bytes(), stream>>>(call, grid);
}

}  // namespace

void multiply_weights(const WeightProducts& call, cudaStream_t stream) {
  const bool are_joint = std::all_of(call.each, call.each + call.products, [](const auto& product) {
    return product.matrices.scale_type == Type::kUint16;
  });
  // With more rows, the kernel for any parameters measures faster.
  with_expander(call.blocks, are_joint && call.rows <= 16, [&](auto* kind) {
    using Weights = std::remove_pointer_t<decltype(kind)>;
    (call.rows <= 8    ? launch<Weights, 1>
     : call.rows <= 16 ? launch<Weights, 2>
                       : launch<Weights, 8>)(call, stream);
  });
}

}  // namespace jq::cuda
