// Quantizes the float rows of a product in blocks, as kernels/blocks/rows.cc does on the CPU.
#pragma once

#include "cuda/products/tile.cuh"
#include "kernels/blocks/row_scale.h"

namespace jq::cuda {

constexpr int kMaxTeam = 1024;

// A thread takes the numbers of one chunk of codes at a time. They stay in registers if its team
// covers the block.
template <class T>
using Chunk = Vector<T, kChunkBytes, kChunkBytes>;

// Seldom-taken paths are calls, since the kernel is so short that fetching its code takes most of
// it.
template <class In>
__device__ __noinline__ Chunk<In> load_ragged_chunk(const In* from, int count) {
  Chunk<In> chunk = {};
  JQ_UNROLL
  for (int i = 0; i < kChunkBytes; ++i) {
    if (i < count) chunk.element[i] = from[i];
  }
  return chunk;
}

template <class In>
__device__ __noinline__ Chunk<int8_t> quantize_by_division(Chunk<In> chunk, float scale) {
  Chunk<int8_t> codes;
  JQ_UNROLL
  for (int i = 0; i < kChunkBytes; ++i)
    codes.element[i] = round_half_even(widen(chunk.element[i]) / scale);
  return codes;
}

template <class In>
JQ_INLINE uint4 quantize_chunk(const Chunk<In>& chunk, Divisor divisor) {
  if (divisor.needs_general()) return bit_cast<uint4>(quantize_by_division(chunk, divisor.scale));
  constexpr float kUnitSpacing = 0x1.8p23f;  // Beside it, an integer is the low bits of the sum.
  Four<uint32_t> quads;
  JQ_UNROLL
  for (int i = 0; i < kChunkBytes; i += kQuad) {
    const auto code = [&](int k) {
      return bit_cast<uint32_t>(divisor.divide(widen(chunk.element[i + k])) + kUnitSpacing);
    };
    quads.element[i / kQuad] = __byte_perm(__byte_perm(code(0), code(1), 0x40),
                                           __byte_perm(code(2), code(3), 0x40), 0x5410);
  }
  return bit_cast<uint4>(quads);
}

// Combines over `team` neighbouring threads: a power of two within a warp, or all of a thread
// block.
template <class Combiner>
JQ_INLINE int32_t across_team(int32_t value, int team, int32_t* of_warps, Combiner combine) {
  JQ_ROLLED
  for (int apart = min(team, kWarp) / 2; apart > 0; apart /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, apart));
  if (team <= kWarp) return value;
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = threadIdx.x % kWarp < team / kWarp ? of_warps[threadIdx.x % kWarp] : 0;
  JQ_UNROLL
  for (int apart = kWarp / 2; apart > 0; apart /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, apart));
  return value;
}

// A team of threads takes one block of one row. With `as_stages`, a batch's codes lie as
// [stage][row][depth], with the chunks in the order of `row_chunk_at`.
template <class In>
__global__ void __launch_bounds__(kMaxTeam)
    quantize_rows(const __grid_constant__ BlockProducts call, int team_bits, bool as_stages) {
  __shared__ int32_t of_warps[2][kMaxTeam / kWarp];
  let_next_kernel_start();
  const int team = 1 << team_bits, stride = team * kChunkBytes;
  const unsigned blocks = call.blocks.count, rows = call.rows,
                 size = blocks == 1 ? call.padded_depth : call.blocks.octets * kOctet;
  const unsigned index = blockIdx.x * (blockDim.x >> team_bits) + (threadIdx.x >> team_bits);
  const unsigned row = index / blocks, block = index - row * blocks;
  const int first = block * size + (threadIdx.x & (team - 1)) * kChunkBytes,
            end = row < rows ? (block + 1) * size : 0;
  const int64_t first_row = int64_t{blockIdx.y} * rows;
  const In* const numbers = static_cast<const In*>(call.input) + (first_row + row) * call.depth;
  const auto load_chunk = [&](int at) {
    return call.depth == call.padded_depth ? *reinterpret_cast<const Chunk<In>*>(numbers + at)
                                           : load_ragged_chunk(numbers + at, call.depth - at);
  };

  Chunk<In> chunk;
  int32_t greatest = 0, sum = 0, at = first;
  JQ_ROLLED
  for (; at < end; at += stride) {
    chunk = load_chunk(at);
    JQ_UNROLL
    for (const In x : chunk.element)
      greatest = max(greatest, bit_cast<int32_t>(widen(x)) & INT32_MAX);
  }
  const float scale =
      row_scale(across_team(greatest, team, of_warps[0], [](int a, int b) { return max(a, b); }));
  const Divisor divisor = Divisor::make(scale);
  const int64_t stage_bytes = as_stages ? rows * kStageDepth : kStageDepth;
  const int swap = as_stages ? row_chunk_at(row % 8, 0) % kStageDepth : 0;
  int8_t* const codes = call.codes + first_row * call.padded_depth +
                        int64_t{row} * (as_stages ? kStageDepth : call.padded_depth);
  // Backwards, since the last chunk is still at hand.
  JQ_ROLLED
  while ((at -= stride) >= first) {
    const uint4 quads = quantize_chunk(chunk, divisor);
    for (const int32_t quad : bit_cast<Four<int32_t>>(quads).element)
      sum = __dp4a(quad, 0x01010101, sum);
    int8_t* const stage = codes + static_cast<unsigned>(at) / kStageDepth * stage_bytes;
    if (call.blocks.bits == 4) {
      // A lane multiplies the two quads of one octet of 4-bit weights, half a step apart.
      const int place = ((at & kStepDepth) | (at & kChunkBytes) / 2) ^ swap;
      *reinterpret_cast<uint2*>(stage + place) = {quads.x, quads.z};
      *reinterpret_cast<uint2*>(stage + (place ^ kChunkBytes)) = {quads.y, quads.w};
    } else {
      *reinterpret_cast<uint4*>(stage + ((at & (kStageDepth - 1)) ^ swap)) = quads;
    }
    if (at > first) chunk = load_chunk(at - stride);
  }
  sum = across_team(sum, team, of_warps[1], [](int a, int b) { return a + b; });
  if (row < rows && (threadIdx.x & (team - 1)) == 0) {
    const int64_t place = (int64_t{blockIdx.y} * blocks + block) * call.padded_rows + row;
    reinterpret_cast<int2*>(call.row_blocks)[place] = {bit_cast<int32_t>(scale), sum};
  }
}

inline void launch_quantize_rows(const BlockProducts& call, bool as_stages, cudaStream_t stream) {
  const int64_t size = call.padded_depth / call.blocks.count;
  // With many rows, small teams fill the GPU, and wait less for each other.
  const int most = call.rows < 512 ? kMaxTeam : 4 * kWarp;
  int team_bits = 1;
  while (1 << team_bits < most && kChunkBytes << team_bits < size) ++team_bits;
  const int team = 1 << team_bits, threads = team > kWarp ? team : 4 * kWarp;
  const auto kernel = call.input_type == Type::kFloat32   ? quantize_rows<float>
                      : call.input_type == Type::kFloat16 ? quantize_rows<Float16>
                                                          : quantize_rows<Bfloat16>;
  const dim3 grid(divide_up(call.rows * call.blocks.count, threads / team),
                  call.shares_rows ? 1 : call.batches);
  kernel<<<grid, threads, 0, stream>>>(call, team_bits, as_stages);
}

}  // namespace jq::cuda
