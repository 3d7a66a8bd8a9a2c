// Depthwise convolutions of 3 by 3 to bytes, which are most of a mobile network's. A thread keeps
// the weights and the finish of four channels in its registers, and slides down strips of pixels.
#include "cuda/products/finish.cuh"
#include "cuda/products/gpu.h"

namespace jq::cuda {
namespace {

constexpr int kWindow = 3, kBlockThreads = 128, kBlocksAtOnce = 4;

// Each line of strips takes `height` rows of one image's results.
struct Strips {
  unsigned height, down, count, at_once;
};

template <Rounding kRounding>
__global__ void __launch_bounds__(kBlockThreads, kBlocksAtOnce)
    slide_down(const __grid_constant__ Layer layer, const Strips strips) {
  const unsigned fours = layer.channels / 4, thread = blockIdx.x * kBlockThreads + threadIdx.x;
  const unsigned four = thread % fours, first_strip = thread / fours;
  if (first_strip >= strips.at_once) return;
  const uint32_t flip = layer.input_is_signed ? 0 : 0x80808080;
  const int32_t zero_point = signed_zero_point(layer.input_zero_point, 0, layer.input_is_signed);
  const uint32_t padding = (zero_point & 0xff) * 0x01010101u ^ flip;

  // A centred weight takes 16 bits. It stands beside a zero, which meets the neighbouring channel.
  int32_t weights[kWindow * kWindow][4], starts[4] = {};
  ToCodes<kRounding> finishes[4];
  bool general = false;
  JQ_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int column = 4 * four + i;
    const int32_t weight_zero_point =
        signed_zero_point(layer.weight_zero_point, column, layer.weights_are_signed);
    JQ_UNROLL
    for (int tap = 0; tap < kWindow * kWindow; ++tap) {
      const uint8_t code = __ldg(layer.weights + tap * layer.channels + column);
      const int32_t centred =
          static_cast<int8_t>(layer.weights_are_signed ? code : code ^ 128) - weight_zero_point;
      weights[tap][i] = (centred & 0xffffu) << 16 * (i % 2), starts[i] -= zero_point * centred;
    }
    general |= (finishes[i] = ToCodes<kRounding>::make(layer, column)).needs_general();
  }

  const unsigned line_fours = layer.width.size * fours, result_fours = layer.width.outputs * fours;
  const auto* const input = reinterpret_cast<const uint32_t*>(layer.input);
  const auto slide = [&](auto is_general) {
    JQ_ROLLED
    for (unsigned strip = first_strip; strip < strips.count; strip += strips.at_once) {
      const unsigned line = strip / layer.width.outputs, place = strip - line * layer.width.outputs;
      const unsigned image = line / strips.down, top = (line - image * strips.down) * strips.height;
      const int x = place * layer.width.stride - layer.width.padding;
      int y = top * layer.height.stride - layer.height.padding;
      unsigned from =
          (image * layer.height.size + y) * line_fours + x * fours + four;  // It may wrap.
      unsigned to = (image * layer.height.outputs + top) * result_fours + place * fours + four;
      // Two rows of the image are on their way while the window is multiplied.
      uint32_t window[kWindow][kWindow], ahead[2][kWindow];
      const auto next_row = [&] {
        JQ_UNROLL
        for (int i = 0; i < kWindow; ++i) {
          window[0][i] = window[1][i], window[1][i] = window[2][i],
          window[2][i] = ahead[0][i] ^ flip;
          const bool is_inside =
              (static_cast<unsigned>(y) < static_cast<unsigned>(layer.height.size)) &
              (static_cast<unsigned>(x + i) < static_cast<unsigned>(layer.width.size));
          ahead[0][i] = ahead[1][i],
          ahead[1][i] = is_inside ? __ldg(input + (from + i * fours)) : padding;
        }
        ++y, from += line_fours;
      };
      JQ_UNROLL
      for (int i = 0; i < kWindow * kWindow; ++i)
        window[i / kWindow][i % kWindow] = ahead[i % 2][i % kWindow] = 0;
      JQ_UNROLL
      for (int i = 0; i < kWindow + 2; ++i) next_row();
      _Pragma("unroll 5") for (int left = ::min(strips.height, layer.height.outputs - top);
                               left > 0; --left, to += result_fours) {
        int32_t codes[4];
        JQ_UNROLL
        for (int i = 0; i < 4; ++i) {
          int32_t sum = starts[i];
          JQ_UNROLL
          for (int tap = 0; tap < kWindow * kWindow; ++tap) {
            const int32_t pixel = window[tap / kWindow][tap % kWindow];
            sum = i < 2 ? __dp2a_lo(weights[tap][i], pixel, sum)
                        : __dp2a_hi(weights[tap][i], pixel, sum);
          }
          codes[i] = finishes[i](sum, 0, is_general.value);
        }
        static_cast<uint32_t*>(layer.output)[to] = low_bytes(codes);
        next_row();
        if (layer.height.stride == 2) next_row();
      }
    }
  };
  general ? slide(std::true_type{}) : slide(std::false_type{});
}

}  // namespace

bool convolve_depthwise_3x3(const Layer& layer, cudaStream_t stream) {
  const auto fits = [](Axis axis) {
    return axis.window == kWindow && axis.dilation == 1 && axis.stride <= 2;
  };
  if (!fits(layer.height) || !fits(layer.width) || layer.columns != layer.channels ||
      layer.channels % 4 != 0 || layer.output_type > Type::kUint8 ||
      layer.input_zero_point.stride != 0 ||
      int64_t{layer.rows} * layer.columns >= int64_t{1} << 32) {
    return false;
  }
  // Strips are cut only until each thread has a few, since each begins with two further rows.
  constexpr int kStripsPerThread = 4, kLeastHeight = 7;
  const int64_t fours = layer.channels / 4, whole = layer.rows / layer.height.outputs;
  const int64_t most =
      std::max<int64_t>(1, Gpu().multiprocessors * kBlocksAtOnce * kBlockThreads / fours);
  const int64_t cuts = std::min(divide_up(kStripsPerThread * most, whole),
                                divide_up(layer.height.outputs, kLeastHeight));
  const unsigned height = divide_up(layer.height.outputs, cuts),
                 down = divide_up(layer.height.outputs, height);
  const unsigned count = whole * down, at_once = divide_up(count, divide_up(count, most));
  const auto kernel = with_product_rounding(
      layer.rounding, [](auto mode) { return slide_down<decltype(mode)::value>; });
  kernel<<<divide_up(at_once * fours, kBlockThreads), kBlockThreads, 0, stream>>>(
      layer, {height, down, count, at_once});
  return true;
}

}  // namespace jq::cuda
