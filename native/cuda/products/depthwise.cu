// Depthwise convolutions, directly: a thread takes four channels of a few pixels.
#include "cuda/products/finish.cuh"
#include "cuda/products/window.cuh"

namespace jq::cuda {
namespace {

struct Tile {
  static constexpr int kRows = 128, kColumns = 32, kThreads = 128;
  static constexpr int kAcross = kColumns / 4, kRowsAtOnce = kThreads / kAcross;
  static constexpr int kRowsPerThread = kRows / kRowsAtOnce;
};

// The codes that four columns multiply, as int8. `at` is that of the pixel or the tap.
class FourCodes {
 public:
  JQ_INLINE FourCodes(const uint8_t* codes, bool is_signed, int column, int columns, int channels)
      : codes_(codes),
        flip_(is_signed ? 0 : 0x80808080),
        are_aligned_(channels == columns && columns % 4 == 0) {
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) channels_[i] = min(column + i, columns - 1) / (columns / channels);
  }

  // No branch lies between the loads, so that they are all under way at once.
  template <int kCount>
  JQ_INLINE void load(const uint32_t (&at)[kCount], uint32_t (&fours)[kCount]) const {
    if (are_aligned_) {
      JQ_UNROLL
      for (int i = 0; i < kCount; ++i)
        fours[i] =
            __ldg(reinterpret_cast<const uint32_t*>(codes_ + (at[i] + channels_[0]))) ^ flip_;
      return;
    }
    JQ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      fours[i] = flip_;
      JQ_UNROLL
      for (int k = 0; k < 4; ++k)
        fours[i] ^= uint32_t{__ldg(codes_ + (at[i] + channels_[k]))} << 8 * k;
    }
  }

 private:
  const uint8_t* codes_;
  uint32_t flip_, channels_[4];
  bool are_aligned_;
};

JQ_INLINE int32_t byte_of(uint32_t four, int index) {
  return static_cast<int8_t>(four >> 8 * index);
}

__global__ void __launch_bounds__(Tile::kThreads)
    depthwise_tile(const __grid_constant__ Layer layer) {
  __shared__ Margins<Tile> margins;
  __shared__ Four<int32_t> spilled[Tile::kRows][Tile::kAcross];
  const Place<Tile> place(layer);
  prepare_margins(layer, place, margins);
  const int own = threadIdx.x % Tile::kAcross, column = place.column + 4 * own;
  if (column >= layer.columns) return;
  const auto row = [](int index) {
    return threadIdx.x / Tile::kAcross + index * Tile::kRowsAtOnce;
  };
  const FourCodes input(layer.input, layer.input_is_signed, column, layer.columns, layer.channels);
  const FourCodes weights(layer.weights, layer.weights_are_signed, column, layer.columns,
                          layer.columns);
  const Four<int32_t> weight_zero_points = margins.weight_zero_points[own];

  Corner corners[Tile::kRowsPerThread];
  uint32_t padding[Tile::kRowsPerThread], sums[Tile::kRowsPerThread][4] = {}, weight_sums[4] = {};
  JQ_UNROLL
  for (int i = 0; i < Tile::kRowsPerThread; ++i) {
    corners[i] = Corner(layer, place.row + row(i));
    padding[i] = (margins.input_zero_points[row(i)] & 0xff) * 0x01010101u;
  }
  Tap tap(layer, 0);
  for (int index = 0; index < layer.depth; ++index, tap.advance(layer, layer.channels)) {
    const uint32_t offset = tap.offset(layer),
                   weights_at[] = {static_cast<uint32_t>(index * layer.columns)};
    uint32_t four[1], factors[4], at[Tile::kRowsPerThread], codes[Tile::kRowsPerThread];
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i)
      at[i] = corners[i].sees(layer, tap) ? corners[i].offset + offset : 0;
    weights.load(weights_at, four), input.load(at, codes);
    JQ_UNROLL
    for (int k = 0; k < 4; ++k)
      weight_sums[k] += factors[k] = byte_of(four[0], k) - weight_zero_points.element[k];
    JQ_UNROLL
    for (int i = 0; i < Tile::kRowsPerThread; ++i)
      codes[i] = corners[i].sees(layer, tap) ? codes[i] : padding[i];
    JQ_UNROLL
    for (int i = 0; i < 4 * Tile::kRowsPerThread; ++i)
      sums[i / 4][i % 4] += byte_of(codes[i / 4], i % 4) * factors[i % 4];
  }
  // The thread finishes these very sums, but in a loop that cannot index registers.
  JQ_UNROLL
  for (int i = 0; i < 4 * Tile::kRowsPerThread; ++i) {
    spilled[row(i / 4)][own].element[i % 4] =
        sums[i / 4][i % 4] - byte_of(padding[i / 4], 0) * weight_sums[i % 4];
  }
  finish_tile(layer, place, margins, [&](int at, int) { return spilled[at][own]; });
}

}  // namespace

void convolve_depthwise(const Layer& layer, cudaStream_t stream) {
  if (convolve_depthwise_3x3(layer, stream)) return;
  depthwise_tile<<<Place<Tile>::count(layer), Tile::kThreads, 0, stream>>>(layer);
}

}  // namespace jq::cuda
