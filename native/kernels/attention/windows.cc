// Finds the keys that a row's mask and bias leave any weight.
#include "kernels/attention/base.h"

namespace jq::JQ_ISA {
namespace {

// A key whose bias is this far below the row's greatest has no weight, and is skipped.
constexpr float kHidingBias = 0x1p19f;

constexpr int kRun = 32;  // So many entries are tested at a time.

// Moves both ends of a window past the keys for which is_hidden(key) holds.
template <class IsHidden>
JQ_INLINE void trim(Window& window, IsHidden is_hidden) {
  const auto hides_run = [&](int64_t first) JQ_LAMBDA {
    uint8_t visible = 0;
    JQ_ROLLED
    for (int i = 0; i < kRun; ++i) visible |= !is_hidden(first + i);
    return visible == 0;
  };
  int32_t first = window.first, end = window.end;
  while (end - first >= kRun && hides_run(end - kRun)) end -= kRun;
  while (end > first && is_hidden(end - 1)) --end;
  while (end - first >= kRun && hides_run(first)) first += kRun;
  while (end > first && is_hidden(first)) ++first;
  window.first = first, window.end = end;
}

float greatest_bias(const Window& window) {
  F32 lanes = splat(-kInfinity);
  int64_t at = window.first;
  for (; at + kLanes <= window.end; at += kLanes) lanes = max(lanes, load(window.bias + at));
  float found = greatest_lane(lanes);
  for (; at < window.end; ++at) found = greatest(found, window.bias[at]);
  return found;
}

}  // namespace

Window narrow(Window window) {
  if (const uint8_t* mask = window.mask) {
    trim(window, [=](int64_t key) JQ_LAMBDA { return mask[key] == 0; });
    if (!__builtin_memchr(mask + window.first, 0, window.end - window.first)) window.mask = nullptr;
  }
  if (const float* bias = window.bias; bias && !window.mask) {
    const float floor = greatest_bias(window) - kHidingBias;
    trim(window, [=](int64_t key) JQ_LAMBDA { return bias[key] < floor; });
    uint32_t bits = 0;
    for (int64_t key = window.first; key < window.end; ++key) bits |= load_as<uint32_t>(bias + key);
    if (bits << 1 == 0) window.bias = nullptr;
  }
  return window;
}

bool load_addends(const Window& window, int64_t first, int count, float* __restrict to) {
  fill_floats(to, count, -kInfinity);
  const int64_t begin = greatest<int64_t>(window.first - first, 0);
  const int64_t end = least<int64_t>(window.end - first, count);
  if (begin >= end) return false;
  if (window.bias) {
    __builtin_memcpy(to + begin, window.bias + first + begin, (end - begin) * sizeof(float));
  } else {
    __builtin_memset(to + begin, 0, (end - begin) * sizeof(float));
  }
  if (!window.mask) return true;
  const uint8_t* __restrict mask = window.mask + first;
  uint8_t visible = 0;
  for (int64_t i = begin; i < end; ++i) to[i] = mask[i] ? to[i] : -kInfinity, visible |= mask[i];
  return visible != 0;
}

}  // namespace jq::JQ_ISA
