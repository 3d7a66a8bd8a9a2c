// Quantizes the float rows of a product in blocks, as kernels/blocks/rows.cc does on the CPU.
#pragma once

#include "cuda/products/tile.cuh"
#include "kernels/blocks/row_scale.h"

namespace jq::cuda {

constexpr int kMaxTeam = 1024;
// A thread takes so many quads at once. They stay in registers if its team covers the block with
// them.
constexpr int kKeptQuads = 4;

// Seldom-taken paths are calls, since the kernel is so short that fetching its code takes most of
// it.
template <class In>
__device__ __noinline__ Four<In> load_ragged_quad(const In* row, int at, int depth) {
  Four<In> quad = {};
  JQ_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    if (at + i < depth) quad.element[i] = row[at + i];
  }
  return quad;
}

inline __device__ __noinline__ Four<float> divide_quad(Four<float> quad, float scale) {
  for (float& x : quad.element) x /= scale;
  return quad;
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

// A team of threads takes one block of one row.
template <class In>
__global__ void __launch_bounds__(kMaxTeam)
    quantize_rows(const __grid_constant__ BlockProducts call, int team_bits) {
  __shared__ int32_t of_warps[2][kMaxTeam / kWarp];
  let_next_kernel_start();
  const int team = 1 << team_bits, stride = team * kQuad;
  const unsigned blocks = call.blocks.count,
                 size = blocks == 1 ? call.padded_depth : call.blocks.octets * kOctet;
  const unsigned index = blockIdx.x * (blockDim.x >> team_bits) + (threadIdx.x >> team_bits);
  const unsigned line = index / blocks, block = index - line * blocks;
  const bool is_real = line < (call.shares_rows ? 1u : call.batches) * call.rows;
  const int first = block * size + (threadIdx.x & (team - 1)) * kQuad,
            end = is_real ? (block + 1) * size : 0;
  const In* const row = static_cast<const In*>(call.input) + int64_t{line} * call.depth;
  const bool is_whole = call.depth == call.padded_depth;

  Four<In> quads[kKeptQuads];
  const auto load_quads = [&](int from) {
    JQ_UNROLL
    for (int i = 0, at = from; i < kKeptQuads; ++i, at += stride) {
      quads[i] = {};
      if (is_whole && at < end) quads[i] = *reinterpret_cast<const Four<In>*>(row + at);
    }
    if (is_whole) return;
    JQ_UNROLL
    for (int i = 0, at = from; i < kKeptQuads; ++i, at += stride)
      quads[i] = load_ragged_quad(row, at, min(end, call.depth));
  };

  int32_t greatest = 0, sum = 0, from = first;
  JQ_ROLLED
  for (; from < end; from += kKeptQuads * stride) {
    load_quads(from);
    JQ_UNROLL
    for (int i = 0; i < kKeptQuads * kQuad; ++i)
      greatest =
          max(greatest, bit_cast<int32_t>(widen(quads[i / kQuad].element[i % kQuad])) & INT32_MAX);
  }
  const float scale =
      row_scale(across_team(greatest, team, of_warps[0], [](int a, int b) { return max(a, b); }));
  const Divisor divisor = Divisor::make(scale);
  int8_t* const to = call.codes + int64_t{line} * call.padded_depth;
  // Backwards, since the last quads are still at hand.
  JQ_ROLLED
  while ((from -= kKeptQuads * stride) >= first) {
    JQ_UNROLL
    for (int i = 0, at = from; i < kKeptQuads; ++i, at += stride) {
      Four<float> reals, steps;
      Four<int8_t> codes;
      JQ_UNROLL
      for (int k = 0; k < kQuad; ++k)
        steps.element[k] = divisor.divide(reals.element[k] = widen(quads[i].element[k]));
      if (divisor.needs_general()) steps = divide_quad(reals, scale);
      JQ_UNROLL
      for (int k = 0; k < kQuad; ++k) codes.element[k] = round_half_even(steps.element[k]);
      sum = __dp4a(bit_cast<int32_t>(codes), 0x01010101, sum);
      // A lane multiplies the two quads of one octet of 4-bit weights, half a step apart.
      const int place = (at & -kStepDepth) | (at >> 1 & 3 * kQuad) | (at & kQuad) << 2;
      if (at < end)
        *reinterpret_cast<Four<int8_t>*>(to + (call.blocks.bits == 4 ? place : at)) = codes;
    }
    if (from > first) load_quads(from - kKeptQuads * stride);
  }
  sum = across_team(sum, team, of_warps[1], [](int a, int b) { return a + b; });
  if (is_real && (threadIdx.x & (team - 1)) == 0) {
    const int64_t at =
        (int64_t{line / call.rows} * blocks + block) * call.padded_rows + line % call.rows;
    reinterpret_cast<int2*>(call.row_blocks)[at] = {bit_cast<int32_t>(scale), sum};
  }
}

inline void launch_quantize_rows(const BlockProducts& call, cudaStream_t stream) {
  const int64_t size = call.padded_depth / call.blocks.count;
  const int64_t count =
      int64_t{call.shares_rows ? 1 : call.batches} * call.rows * call.blocks.count;
  int team_bits = 1;
  while (1 << team_bits < kMaxTeam && (kKeptQuads * kQuad << team_bits) < size) ++team_bits;
  const int team = 1 << team_bits, threads = team > kWarp ? team : 4 * kWarp;
  const auto kernel = call.input_type == Type::kFloat32   ? quantize_rows<float>
                      : call.input_type == Type::kFloat16 ? quantize_rows<Float16>
                                                          : quantize_rows<Bfloat16>;
  kernel<<<divide_up(count, threads / team), threads, 0, stream>>>(call, team_bits);
}

}  // namespace jq::cuda
