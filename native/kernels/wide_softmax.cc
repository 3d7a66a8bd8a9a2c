// LiteRT's softmax of 16-bit codes. jaxquant/ops/_rows/wide_softmax.py has the same steps.
#include "kernels/panel.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

constexpr int32_t kLastPlace = 65535, kLargestEntry = 32767;

// A table has a piece for each 128 places: its start in the low half, and its rise in the high.
template <class Integers>
JQ_INLINE Integers interpolated(Integers piece, Integers place) {
  return ((piece & 0xffff) + (((piece >> 16) * (place & 127) + 64) >> 7)) & kLargestEntry;
}

}  // namespace

void wide_softmax(const WideSoftmaxRow& shared, Type input, Type output) {
  const WideSoftmaxRow row = shared;  // a copy, which stores of bytes cannot alias
  int32_t* __restrict entries = row.scratch;
  int32_t greatest = INT16_MIN;
  with_input_code(input, [&](auto code) JQ_LAMBDA {
    const auto* __restrict codes = static_cast<const decltype(code)*>(row.codes);
    for (int64_t i = 0; i < row.size; ++i) {
      entries[i] = codes[i];
      greatest = codes[i] > greatest ? codes[i] : greatest;
    }
    return nullptr;
  });
  for (int i = 0; i < kStep; ++i) entries[row.size + i] = 0;

  const I32 zero = splat(0);
  const auto rescale = GeneralRescaler<Rounding::kDouble>::make(
      {max(splat(row.multiplier), zero), clamp(splat(row.shift), CodeRange{kMinShift, kMaxShift})});
  for (int64_t at = 0; at < row.size; at += kLanes) {
    const I32 exponent = rescale(load(entries + at) - greatest);
    store_as(entries + at, clamp(exponent, CodeRange{-kLastPlace, 0}) + kLastPlace);
  }
  for (int64_t at = 0; at < row.size; at += kLanes) {
    int32_t pieces[kLanes];
    JQ_UNROLL
    for (int i = 0; i < kLanes; ++i) pieces[i] = row.pieces[entries[at + i] >> 7];
    store_as(entries + at, interpolated(load(pieces), load(entries + at)));
  }
  uint64_t sum = 0;
  for (int64_t i = 0; i < row.size; ++i) sum += static_cast<uint32_t>(entries[i]);

  // The sum is scaled to between 1 and 2, and its fraction is the place of its reciprocal.
  const int bits = 64 - __builtin_clzll(sum | 2);
  const int32_t fraction = static_cast<int32_t>(((sum << (47 - bits)) + (1 << 29)) >> 30) - 65536;
  const int32_t place = fraction < 0 ? 0 : fraction < kLastPlace ? fraction : kLastPlace;
  const int32_t reciprocal = interpolated(row.pieces[kSoftmaxPieces + (place >> 7)], place);
  const int shift = bits < 32 ? bits - 1 : 31;  // From there on, every result is 0.
  const I32 zero_point = clamp(splat(row.zero_point), row.range);
  with_output_code(output, [&](auto code) JQ_LAMBDA {
    auto* results = static_cast<decltype(code)*>(row.output);
    for (int64_t at = 0; at < row.size; at += kStep) {
      I32 step[kUnroll];
      JQ_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        const I32 product = load(entries + at + i * kLanes) * reciprocal;
        step[i] = clamp(halve_rounding_up(product >> (shift - 1)) + zero_point, row.range);
      }
      store_within(results + at, step, row.size - at);
    }
    return nullptr;
  });
}

}  // namespace jq::JQ_ISA
