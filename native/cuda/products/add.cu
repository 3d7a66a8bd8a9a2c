// Adds two arrays of bytes in a fixed-point mode, as a residual connection does. XLA would take
// 64-bit steps for each element, and launch a dozen kernels for the multipliers.
#include "cuda/products/gpu.h"
#include "cuda/products/tile.cuh"
#include "kernels/fixed_point_sum.h"

namespace jq::cuda {
namespace {

template <Rounding kRounding, class Code>
__global__ void __launch_bounds__(kThreads) add_codes(const __grid_constant__ Addition call) {
  using Op = Sum<kRounding, Code, false>;
  __shared__ Op prepared;
  if (threadIdx.x == 0) {
    int32_t words[kMaxParameters];
    JQ_UNROLL
    for (int i = 0; i < kMaxParameters; ++i) words[i] = *call.parameters[i];
    prepared = Op::prepare({words, 1}, call.range);
  }
  __syncthreads();
  const Op op = prepared;
  const Code *a = static_cast<const Code*>(call.a), *b = static_cast<const Code*>(call.b);
  const int64_t first = blockIdx.x * kThreads + threadIdx.x, stride = gridDim.x * kThreads;
  const int64_t chunks = op.needs_general() ? 0 : call.size / kChunkBytes;
  for (int64_t at = first; at < chunks; at += stride) {
    const auto x = reinterpret_cast<const Four<uint32_t>*>(a)[at],
               y = reinterpret_cast<const Four<uint32_t>*>(b)[at];
    Vector<uint8_t, kChunkBytes> sums;
    JQ_UNROLL
    for (int i = 0; i < kChunkBytes; ++i) {
      const Code left = x.element[i / 4] >> i % 4 * 8, right = y.element[i / 4] >> i % 4 * 8;
      sums.element[i] = op(left, right, {call.range, false});
    }
    reinterpret_cast<decltype(sums)*>(call.output)[at] = sums;
  }
  for (int64_t at = chunks * kChunkBytes + first; at < call.size; at += stride)
    call.output[at] = op(a[at], b[at], {call.range, true});
}

}  // namespace

void add(const Addition& call, cudaStream_t stream) {
  constexpr int kBlocksAtOnce = 4;
  const int64_t blocks = std::min<int64_t>(divide_up(call.size, kThreads * kChunkBytes),
                                           Gpu().multiprocessors * kBlocksAtOnce);
  const auto kernel = with_fixed_point_rounding(call.rounding, [&](auto mode) {
    return call.is_signed ? add_codes<decltype(mode)::value, int8_t>
                          : add_codes<decltype(mode)::value, uint8_t>;
  });
  required(kernel)<<<blocks, kThreads, 0, stream>>>(call);
}

}  // namespace jq::cuda
