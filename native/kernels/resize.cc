// Bilinear blends of bytes, exact in integers until they are rounded.
#include "kernels/panel.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

template <class Code>
void along_width(const uint8_t* line, const Blend* blends, int64_t count, int64_t channels,
                 int32_t* __restrict to) {
  for (int64_t x = 0; x < count; ++x, to += channels) {
    const Code* first = reinterpret_cast<const Code*>(line) + blends[x].first * channels;
    const Code* second = reinterpret_cast<const Code*>(line) + blends[x].second * channels;
    const int32_t weight = blends[x].weight;
    int64_t channel = 0;
    for (; channel + kPanelColumns <= channels; channel += kPanelColumns) {
      I32 a[kPanelVectors], b[kPanelVectors];
      load_panel(first + channel, a);
      load_panel(second + channel, b);
      JQ_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) {
        store_as(to + channel + i * kLanes, a[i] * (1 << kBlendBits) + (b[i] - a[i]) * weight);
      }
    }
    for (; channel < channels; ++channel) {
      __asm__("");  // too few to repay the checks of a vectorized loop
      to[channel] =
          first[channel] * (1 << kBlendBits) + (second[channel] - first[channel]) * weight;
    }
  }
}

template <Rounding kRounding>
JQ_INLINE I32 round_blend(I32 sum) {
  constexpr int kBits = 2 * kBlendBits, kHalf = 1 << (kBits - 1);
  if constexpr (kRounding == Rounding::kHalfEven)
    return (sum + (kHalf - 1) + (sum >> kBits & 1)) >> kBits;
  if constexpr (kRounding == Rounding::kHalfAway) return (sum + kHalf + (sum >> 31)) >> kBits;
  return (sum + (sum >> 31 & (2 * kHalf - 1))) >> kBits;
}

template <Rounding kRounding>
void along_height(const int32_t* first, const int32_t* second, int32_t weight, int64_t size,
                  uint8_t* to) {
  for (int64_t at = 0; at < size; at += kStep) {
    I32 a[kUnroll], b[kUnroll];
    load_step(first + at, a);
    load_step(second + at, b);
    JQ_UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      a[i] = round_blend<kRounding>(a[i] * (1 << kBlendBits) + (b[i] - a[i]) * weight);
    }
    store_within(to + at, a, size - at);
  }
}

template <class Code, Rounding kRounding>
constexpr ResizeKernel kResize = {along_width<Code>, along_height<kRounding>};

}  // namespace

const ResizeKernel* select_resize(Type type, Rounding rounding) {
  return with_float_rounding(rounding, [=](auto mode) {
    constexpr Rounding kRounding = decltype(mode)::value;
    return type == Type::kInt8    ? &kResize<int8_t, kRounding>
           : type == Type::kUint8 ? &kResize<uint8_t, kRounding>
                                  : nullptr;
  });
}

}  // namespace jq::JQ_ISA
