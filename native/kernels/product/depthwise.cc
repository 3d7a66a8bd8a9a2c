// Depthwise sums of raw codes times centred weights, kShortLanes channels at a time.
#include "product.h"

namespace jq::JQ_ISA {
namespace {

// Nine taps, as three columns of which each window has kNew that the one before it lacks. They are
// multiplied as four pairs and a single tap. The weights and the shared taps stay in registers.
template <class Code, int kNew>
void nine_taps(const WindowRun run, const int16_t* weights, int64_t stride, int32_t* sums) {
  for (int column = 0; column < run.columns; column += kShortLanes, weights += kShortLanes) {
    const int64_t channel = run.first_channel + column;
    const uint8_t* const* pixels = run.pixels;
    const auto tap = [&](int index) JQ_LAMBDA {
      return reinterpret_cast<const Code*>(pixels[index]) + channel;
    };
    const auto codes = [&](int first, int second)
                           JQ_LAMBDA { return load_pair(tap(first), tap(second)); };
    const auto factors = [&](int first, int second) JQ_LAMBDA {
      return load_pair(weights + first * stride, weights + second * stride);
    };
    const ShortPair top_factors[] = {factors(0, 1), factors(3, 4), factors(6, 7)};
    const ShortPair bottom_factors = factors(5, 8);
    const Shorts corner_factor = load_shorts(weights + 2 * stride);
    ShortPair tops[3] = {}, bottom = kNew == 1 ? codes(2, 5) : codes(2, 2);
    JQ_UNROLL
    for (int i = kNew; i < 3; ++i) tops[i] = codes(3 * (i - kNew), 3 * (i - kNew) + 1);
#pragma GCC unroll 3
    for (int window = 0; window < run.count; ++window, pixels += 3 * kNew) {
      ShortSums sum = {};
      // The corner is a tap of the last window's bottom pair, if the two overlap.
      const Shorts corner = kNew == 1   ? first_of(bottom)
                            : kNew == 2 ? second_of(bottom)
                                        : load_shorts(tap(2));
      add_products(sum, corner, corner_factor);
      JQ_UNROLL
      for (int i = 0; i < 3; ++i) {
        tops[i] = i + kNew < 3 ? tops[(i + kNew) % 3] : codes(3 * i, 3 * i + 1);
        add_products(sum, tops[i], top_factors[i]);
      }
      bottom = codes(5, 8);
      add_products(sum, bottom, bottom_factors);
      store_sums(sums + window * kBlockColumns + column, sum);
    }
  }
}

template <class Code, int kWindows>
JQ_INLINE void any_taps(const WindowRun run, int first, const int16_t* weights, int64_t stride,
                        int32_t* sums) {
  for (int column = 0; column < run.columns; column += kShortLanes) {
    ShortSums sum[kWindows];
    JQ_UNROLL
    for (int i = 0; i < kWindows; ++i) sum[i] = ShortSums{};
    const auto codes = [&](int window, int64_t tap) JQ_LAMBDA {
      const uint8_t* pixel = run.pixels[(first + window) * run.step + tap];
      return reinterpret_cast<const Code*>(pixel) + run.first_channel + column;
    };
    const int16_t* factors = weights + column;
    int64_t tap = 0;
    for (; kPrefersPairs && tap + 2 <= run.taps; tap += 2, factors += 2 * stride) {
      const ShortPair pair = load_pair(factors, factors + stride);
      JQ_UNROLL
      for (int i = 0; i < kWindows; ++i)
        add_products(sum[i], load_pair(codes(i, tap), codes(i, tap + 1)), pair);
    }
    for (; tap < run.taps; ++tap, factors += stride) {
      const Shorts factor = load_shorts(factors);
      JQ_UNROLL
      for (int i = 0; i < kWindows; ++i) add_products(sum[i], load_shorts(codes(i, tap)), factor);
    }
    JQ_UNROLL
    for (int i = 0; i < kWindows; ++i)
      store_sums(sums + (first + i) * kBlockColumns + column, sum[i]);
  }
}

template <class Code>
void convolve(const WindowRun& run, const int16_t* weights, int64_t stride, int32_t* sums) {
  if (run.taps == 9 && run.step == 3) return nine_taps<Code, 1>(run, weights, stride, sums);
  if (run.taps == 9 && run.step == 6) return nine_taps<Code, 2>(run, weights, stride, sums);
  if (run.taps == 9 && run.step == 9) return nine_taps<Code, 3>(run, weights, stride, sums);
  int first = 0;
  for (; first + 4 <= run.count; first += 4) any_taps<Code, 4>(run, first, weights, stride, sums);
  for (; first < run.count; ++first) any_taps<Code, 1>(run, first, weights, stride, sums);
}

}  // namespace

void depthwise(const WindowRun& run, const int16_t* weights, int64_t stride, int32_t* sums) {
  if (run.is_wide) return convolve<int16_t>(run, weights, stride, sums);
  (run.is_signed ? convolve<int8_t> : convolve<uint8_t>)(run, weights, stride, sums);
}

}  // namespace jq::JQ_ISA
