// Loads the scales and zero points of a strip of weights.
#pragma once

#include "kernels/blocks/base.h"
#include "kernels/blocks/short_parameters.h"

namespace jq::JQ_ISA {

// Where the parameters of some columns are, at the first block.
struct ParameterPlaces {
  int64_t first, panel_stride;

  JQ_INLINE int64_t of(int vector, int64_t block) const {
    return first + vector / kPanelVectors * panel_stride + block * kPanelColumns +
           vector % kPanelVectors * kLanes;
  }
};

JQ_INLINE F32 load_scale(const WeightStrip& strip, int64_t at) {
  constexpr int kAhead = kBytesInFlight / 8;  // A block has so many bytes for each of its scales.
  if (strip.scale_type == Type::kFloat32) {
    prefetch(static_cast<const float*>(strip.scales) + at, 2 * kAhead);
    return load(static_cast<const float*>(strip.scales) + at);
  }
  const auto* words = static_cast<const uint16_t*>(strip.scales) + at;
  prefetch(words, kAhead);
  return short_scale(load(words), strip.scale_type);
}

JQ_INLINE I32 load_zero_point(const WeightStrip& strip, int64_t at) {
  if (strip.scale_type == Type::kUint16) {
    return joint_zero_point(load(static_cast<const uint16_t*>(strip.scales) + at));
  }
  int32_t widened[kLanes];
  JQ_ROLLED
  for (int lane = 0; lane < kLanes; ++lane) widened[lane] = strip.zero_points[at + lane];
  return load(widened);
}

JQ_INLINE bool has_zero_points(const WeightStrip& strip) {
  return strip.scale_type == Type::kUint16 || strip.zero_points != nullptr;
}

}  // namespace jq::JQ_ISA
