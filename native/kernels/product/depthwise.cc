// Depthwise sums of raw codes times centred weights, kShortLanes channels at a time.
#include "product.h"

namespace jq::JQ_ISA {
namespace {

template <class Code>
JQ_INLINE Shorts load_tap(const uint8_t* pixel, int64_t channel) {
  return load_shorts(reinterpret_cast<const Code*>(pixel + channel));
}

// Nine taps, of which each window has kNew that the one before it lacks. The weights and the shared
// taps stay in registers.
template <class Code, int kNew>
void nine_taps(const WindowRun run, const int16_t* weights, int64_t stride, int32_t* sums) {
  for (int column = 0; column < run.columns; column += kShortLanes) {
    const int64_t channel = run.first_channel + column;
    const uint8_t* const* pixels = run.pixels;
    Shorts factors[9], codes[9];
    JQ_UNROLL
    for (int tap = 0; tap < 9; ++tap) factors[tap] = load_shorts(weights + tap * stride + column);
    JQ_UNROLL
    for (int tap = kNew; tap < 9; ++tap) codes[tap] = load_tap<Code>(pixels[tap - kNew], channel);
#pragma GCC unroll 3
    for (int window = 0; window < run.count; ++window, pixels += kNew) {
      ShortSums sum = {};
      JQ_UNROLL
      for (int tap = 0; tap < 9; ++tap) {
        codes[tap] =
            tap + kNew < 9 ? codes[(tap + kNew) % 9] : load_tap<Code>(pixels[tap], channel);
        add_products(sum, codes[tap], factors[tap]);
      }
      store_sums(sums + window * kBlockColumns + column, sum);
    }
  }
}

template <class Code, int kWindows>
JQ_INLINE void any_taps(const WindowRun& run, int first, const int16_t* weights, int64_t stride,
                        int32_t* sums) {
  for (int column = 0; column < run.columns; column += kShortLanes) {
    ShortSums sum[kWindows] = {};
    for (int64_t tap = 0; tap < run.taps; ++tap) {
      const Shorts factor = load_shorts(weights + tap * stride + column);
      JQ_UNROLL
      for (int i = 0; i < kWindows; ++i) {
        const uint8_t* pixel = run.pixels[(first + i) * run.step + tap];
        add_products(sum[i], load_tap<Code>(pixel, run.first_channel + column), factor);
      }
    }
    JQ_UNROLL
    for (int i = 0; i < kWindows; ++i)
      store_sums(sums + (first + i) * kBlockColumns + column, sum[i]);
  }
}

template <class Code>
void convolve(const WindowRun& run, const int16_t* weights, int64_t stride, int32_t* sums) {
  if (run.taps == 9 && run.step == 3) return nine_taps<Code, 3>(run, weights, stride, sums);
  if (run.taps == 9 && run.step == 6) return nine_taps<Code, 6>(run, weights, stride, sums);
  if (run.taps == 9 && run.step == 9) return nine_taps<Code, 9>(run, weights, stride, sums);
  int first = 0;
  for (; first + 4 <= run.count; first += 4) any_taps<Code, 4>(run, first, weights, stride, sums);
  for (; first < run.count; ++first) any_taps<Code, 1>(run, first, weights, stride, sums);
}

}  // namespace

void depthwise(const WindowRun& run, const int16_t* weights, int64_t stride, int32_t* sums) {
  (run.is_signed ? convolve<int8_t> : convolve<uint8_t>)(run, weights, stride, sums);
}

}  // namespace jq::JQ_ISA
