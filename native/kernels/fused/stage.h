// Applies a ByteStage to sums in registers.
#pragma once

#include "fused.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {

constexpr int64_t first_field(int64_t column) {
  return column / kPanelColumns * kPanelColumns * kColumnFields + column % kPanelColumns;
}

// The fields of kLanes columns. The first is the value that their sums start from.
struct ColumnFields {
  const int32_t* first;

  JQ_INLINE I32 operator[](int field) const { return load(first + field * kPanelColumns); }
};

JQ_INLINE ColumnFields fields_at(const ByteStage& stage, uint64_t column) {
  return {stage.fields + first_field(column)};
}

// Compiles `finish` for each rounding that this set tells apart.
template <class Finish>
JQ_INLINE void with_stage_rounding(const ByteStage& stage, Finish finish) {
  if (stage.rounding == Rounding::kDouble) return finish(RoundingTag<Rounding::kDouble>{});
  if constexpr (kRoundsOnceApart) {
    if (stage.rounding == Rounding::kSingle) return finish(RoundingTag<Rounding::kSingle>{});
  }
  finish(RoundingTag<Rounding::kDoubleUp>{});
}

// Takes rescaled sums, four vectors at a time, to the bytes that are stored.
class Narrower {
 public:
  JQ_INLINE explicit Narrower(const ByteStage& stage)
      : low_(Bytes{} + stage.low),
        high_(Bytes{} + stage.high),
        flip_(Bytes{} + stage.flip),
        zero_point_(stage.zero_point) {}

  JQ_INLINE Bytes operator()(const I32* four) const {
    const Bytes bytes = pack_bytes(four, zero_point_), raised = bytes < low_ ? low_ : bytes;
    return (raised > high_ ? high_ : raised) ^ flip_;
  }

 private:
  Bytes low_, high_, flip_;
  int16_t zero_point_;
};

JQ_INLINE Bytes look_up_bytes(const ByteTable& table, Bytes codes) {
  uint8_t indices[sizeof codes], entries[sizeof codes];
  store_as(indices, codes);
  JQ_UNROLL
  for (unsigned at = 0; at < sizeof codes; at += ByteTable::kStep) {
    table.look_up(indices + at, entries + at);
  }
  return load_as<Bytes>(entries);
}

// Stores the bytes of kVectors vectors, from vector `first` of the four on.
template <int kVectors>
JQ_INLINE void store_part(uint8_t* to, Bytes bytes, int first) {
  if constexpr (kVectors == 3) {
    store_part<2>(to, bytes, first);
    store_part<1>(to + 2 * kLanes, bytes, first + 2);
  } else {
    using Part = typename ByteVector<kVectors * kLanes>::Type;
    store_as(to, load_as<Part>(reinterpret_cast<const uint8_t*>(&bytes) + first * kLanes));
  }
}

}  // namespace jq::JQ_ISA
