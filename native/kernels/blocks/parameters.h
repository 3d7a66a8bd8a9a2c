// Loads the scales, offsets and zero points of a strip of weights.
#pragma once

#include "kernels/blocks/base.h"
#include "kernels/blocks/short_parameters.h"

namespace jq::JQ_ISA {

// Where the parameters of some columns are, in the first line.
struct ParameterPlaces {
  int64_t first, panel_stride;

  JQ_INLINE ParameterPlaces(const WeightStrip& strip, int column)
      : first(column / kPanelColumns * strip.scale_lines * kPanelColumns + column % kPanelColumns),
        panel_stride(strip.scale_lines * kPanelColumns) {}
  JQ_INLINE int64_t of(int vector, int64_t line) const {
    return first + vector / kPanelVectors * panel_stride + line * kPanelColumns +
           vector % kPanelVectors * kLanes;
  }
};

// Loads a block's scales, or its offsets.
template <bool kOffsets, int kVectors>
JQ_INLINE void load_parameters(F32 (&found)[kVectors], const WeightStrip& strip,
                               const Blocks& blocks, ParameterPlaces places, int64_t block) {
  constexpr int kAhead = kBytesInFlight / 8;  // A block has so many bytes for each of its scales.
  const auto read = [&](auto type, int vector, int64_t line) JQ_LAMBDA {
    const auto* from = static_cast<const decltype(type)*>(strip.scales) + places.of(vector, line);
    if constexpr (!kOffsets) prefetch(from, sizeof type / 2 * kAhead);
    return load(from);
  };
  if (strip.scale_type == Type::kInt16) {
    const NestedLines lines = nested_lines(blocks, block);
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      found[i] = read(Float16{}, i, lines.factors + kOffsets) *
                 nested_multiplier(read(int16_t{}, i, lines.multipliers), kOffsets);
    }
  } else if (kOffsets || strip.scale_type == Type::kFloat16) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i)
      found[i] = read(Float16{}, i, (block << blocks.has_offsets) + kOffsets);
  } else if (strip.scale_type == Type::kFloat32) {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i) found[i] = read(float{}, i, block);
  } else {
    JQ_UNROLL
    for (int i = 0; i < kVectors; ++i)
      found[i] = short_scale(read(uint16_t{}, i, block), strip.scale_type);
  }
}

JQ_INLINE I32 load_zero_point(const WeightStrip& strip, int64_t at) {
  if (strip.scale_type == Type::kUint16) {
    return joint_zero_point(load(static_cast<const uint16_t*>(strip.scales) + at));
  }
  return load(strip.zero_points + at);
}

JQ_INLINE bool has_zero_points(const WeightStrip& strip) {
  return strip.scale_type == Type::kUint16 || strip.zero_points != nullptr;
}

}  // namespace jq::JQ_ISA
