// Loads and stores of a panel's width of elements, or of its first few.
#pragma once

#include "kernels/memory.h"

namespace jq::JQ_ISA {

constexpr int kPanelVectors = kPanelColumns / kLanes;

// memcpy for fewer than 128 bytes, without the call.
JQ_INLINE void copy_short(void* to, const void* from, int count) {
  int at = 0;
  JQ_UNROLL
  for (int size = 64; size > 0; size /= 2) {
    if (count & size) {
      __builtin_memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, size);
      at += size;
    }
  }
}

template <class Code>
JQ_INLINE void load_panel(const Code* from, I32* panel) {
  if constexpr (kStep == kPanelColumns) {
    load_step(from, panel);
  } else {
    JQ_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) panel[i] = load(from + i * kLanes);
  }
}

// Stores what fits of a step in the `room` that is left.
template <class Out, class Vector>
JQ_INLINE void store_within(Out* to, const Vector* step, int64_t room) {
  if (room >= kStep) return store(to, step);
  Out results[kStep];
  store(results, step);
  copy_short(to, results, room % kStep * sizeof(Out));
}

template <class Out, class Vector>
JQ_INLINE void store_panel(Out* to, const Vector* panel, int count) {
  constexpr int kVectors = kPanelVectors > kUnroll ? kPanelVectors : kUnroll;
  Vector steps[kVectors];
  Out results[kVectors * kLanes];
  JQ_UNROLL
  for (int i = 0; i < kVectors; ++i) steps[i] = panel[i % kPanelVectors];
  JQ_UNROLL
  for (int i = 0; i < kVectors; i += kUnroll) store(results + i * kLanes, steps + i);
  if (count == kPanelColumns) {
    __builtin_memcpy(to, results, kPanelColumns * sizeof(Out));
  } else {
    copy_short(to, results, (count & (kPanelColumns - 1)) * sizeof(Out));
  }
}

}  // namespace jq::JQ_ISA
