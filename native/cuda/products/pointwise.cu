// Shallow matrix products of many rows to bytes, such as a mobile network's 1 by 1 convolutions.
// Their time goes to the finish, so a warp keeps that of 32 columns in its registers, and uses no
// shared memory. Lane 4 * g + t has the rows g and g + 8 of each 16, and eight columns from 8 * t
// on.
#include "cuda/products/finish.cuh"
#include "cuda/products/gpu.h"

namespace jq::cuda {
namespace {

constexpr int kColumns = 32, kTiles = 2, kRows = 16 * kTiles, kBlockThreads = 128,
              kBlocksAtOnce = 3;

template <Rounding kRounding>
__global__ void __launch_bounds__(kBlockThreads, kBlocksAtOnce)
    multiply_shallow(const __grid_constant__ Layer layer, int strips, int at_once) {
  const int lane = threadIdx.x % kWarp, warp = (blockIdx.x * kBlockThreads + threadIdx.x) / kWarp;
  if (warp / strips >= at_once) return;
  const int first_column = warp % strips * kColumns, column = first_column + lane % 4 * 8;
  const int lines = layer.depth / kQuad;
  const auto line_of = [&](int own, int line) {
    own = min(own, layer.columns - 4);
    return layer.weights + (own / kPanelColumns * (lines + 1) + line) * kLineBytes +
           own % kPanelColumns * kQuad;
  };

  // Each lane prepares one column, and then they share those.
  const int prepared = min(first_column + lane, layer.columns - 1);
  const auto words = bit_cast<Vector<int32_t, sizeof(ToCodes<kRounding>) / 4, 4>>(
      ToCodes<kRounding>::make(layer, prepared));
  const int32_t zero_point = signed_zero_point(layer.input_zero_point, 0, layer.input_is_signed);
  const int32_t weight_zero_point =
      signed_zero_point(layer.weight_zero_point, prepared, layer.weights_are_signed);
  const int32_t column_sum =
      reinterpret_cast<const int32_t*>(line_of(prepared / 4 * 4, lines))[prepared % 4];
  const int32_t start = -zero_point * (column_sum - weight_zero_point * layer.depth);
  ToCodes<kRounding> finishes[8];
  int32_t starts[8];
  JQ_UNROLL
  for (int i = 0; i < 8; ++i) {
    auto own = words;
    JQ_UNROLL
    for (int32_t& word : own.element) word = __shfl_sync(~0u, word, lane % 4 * 8 + i);
    finishes[i] = bit_cast<ToCodes<kRounding>>(own),
    starts[i] = __shfl_sync(~0u, start, lane % 4 * 8 + i);
  }
  const bool general = __any_sync(
      ~0u, bit_cast<ToCodes<kRounding>>(words).needs_general() || weight_zero_point != 0);

  // Of each step, the lane gives one octet: of its rows, and of four columns.
  const uint8_t* const weights = line_of(first_column + lane / 4 * 4, lane % 4 * 2);
  const uint32_t flip = layer.input_is_signed ? 0 : 0x80808080, depth = layer.depth;
  const auto multiply = [&](auto is_general) {
    const auto load_rows = [&](int row, uint32_t at, uint2(&octets)[2 * kTiles]) {
      JQ_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        const uint32_t from = min(row + 8 * i, layer.rows - 1) * depth +
                              ::min(at + lane % 4 * kOctet, depth - kOctet);
        octets[i] = __ldg(reinterpret_cast<const uint2*>(layer.input + from));
      }
    };
    int row = warp / strips * kRows + lane / 4;
    uint2 next[2 * kTiles];
    load_rows(row, 0, next);
    JQ_ROLLED
    for (; row - lane / 4 < layer.rows; row += at_once * kRows) {
      int32_t sums[kTiles][4][4], row_sums[kTiles][4] = {};
      JQ_UNROLL
      for (int i = 0; i < 16 * kTiles; ++i)
        sums[i / 16][i / 4 % 4][i % 4] = starts[i % 2 * 4 + i / 4 % 4];
      JQ_ROLLED
      for (uint32_t at = 0; at < depth; at += kStepDepth) {
        const bool is_within = at + lane % 4 * kOctet < depth, is_last = at + kStepDepth >= depth;
        Four<uint32_t> quads[2] = {};
        JQ_UNROLL
        for (int i = 0; i < 2 && is_within; ++i)
          quads[i] = bit_cast<Four<uint32_t>>(
              __ldg(reinterpret_cast<const uint4*>(weights + (at / kQuad + i) * kLineBytes)));
        JQ_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint2 upper = next[2 * tile], lower = next[2 * tile + 1];
          const uint32_t rows[4] = {upper.x ^ flip, lower.x ^ flip, upper.y ^ flip, lower.y ^ flip};
          JQ_UNROLL
          for (int i = 0; i < 4; ++i) {
            const uint32_t own[2] = {quads[0].element[i], quads[1].element[i]};
            add_products(sums[tile][i], rows, own);
          }
          const uint32_t ones[2] = {is_within * 0x01010101u, is_within * 0x01010101u};
          if (is_general.value) add_products(row_sums[tile], rows, ones);
        }
        load_rows(is_last ? row + at_once * kRows : row, is_last ? 0 : at + kStepDepth, next);
      }
      JQ_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        int32_t codes[2][4];
        JQ_UNROLL
        for (int k = 0; k < 8; ++k) {
          int32_t sum = sums[i / 2][k % 4][i % 2 * 2 + k / 4];
          if (is_general.value)
            sum -=
                __shfl_sync(~0u, weight_zero_point, lane % 4 * 8 + k) * row_sums[i / 2][i % 2 * 2];
          codes[k / 4][k % 4] = finishes[k](sum, 0, is_general.value);
        }
        uint8_t* const to =
            static_cast<uint8_t*>(layer.output) + int64_t{row + 8 * i} * layer.columns + column;
        if (row + 8 * i < layer.rows && column < layer.columns)
          *reinterpret_cast<uint2*>(to) = {low_bytes(codes[0]), low_bytes(codes[1])};
      }
    }
  };
  general ? multiply(std::true_type{}) : multiply(std::false_type{});
}

}  // namespace

bool convolve_pointwise(const Layer& layer, cudaStream_t stream) {
  constexpr int kMostDepth = 192, kLeastRows = 4096;
  const auto fits = [](Axis axis) {
    return axis.window == 1 && axis.stride == 1 && axis.padding == 0 && axis.outputs == axis.size;
  };
  if (!fits(layer.height) || !fits(layer.width) || layer.depth > kMostDepth ||
      layer.rows < kLeastRows || layer.depth % kOctet != 0 || layer.columns % 8 != 0 ||
      layer.output_type > Type::kUint8 || layer.input_zero_point.stride != 0) {
    return false;
  }
  const int64_t strips = divide_up(layer.columns, kColumns), tiles = divide_up(layer.rows, kRows);
  const int64_t most =
      std::max<int64_t>(1, Gpu().multiprocessors * kBlocksAtOnce * kBlockThreads / kWarp / strips);
  const int64_t at_once = divide_up(tiles, divide_up(tiles, most));
  const auto kernel = with_product_rounding(
      layer.rounding, [](auto mode) { return multiply_shallow<decltype(mode)::value>; });
  kernel<<<divide_up(at_once * strips * kWarp, kBlockThreads), kBlockThreads, 0, stream>>>(
      layer, strips, at_once);
  return true;
}

}  // namespace jq::cuda
