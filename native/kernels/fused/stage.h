// Applies a ByteStage to sums in registers.
#pragma once

#include "column_rescaler.h"
#include "fused.h"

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

JQ_INLINE Bytes look_up_bytes(const ByteTable& table, Bytes codes) {
  uint8_t indices[sizeof codes], entries[sizeof codes];
  store_as(indices, codes);
  JQ_UNROLL
  for (unsigned at = 0; at < sizeof codes; at += ByteTable::kStep) {
    table.look_up(indices + at, entries + at);
  }
  return load_as<Bytes>(entries);
}

// Clamps and flips saturated uint8 codes.
class ByteClamp {
 public:
  JQ_INLINE explicit ByteClamp(const ByteStage& stage)
      : low_(Bytes{} + stage.low), high_(Bytes{} + stage.high), flip_(Bytes{} + stage.flip) {}

  JQ_INLINE Bytes operator()(Bytes codes) const {
    const Bytes raised = codes < low_ ? low_ : codes;
    return (raised > high_ ? high_ : raised) ^ flip_;
  }

 private:
  Bytes low_, high_, flip_;
};

// Copies the first `size` bytes, fewer than twice kPiece, in two moves that may overlap.
template <int kPiece>
JQ_INLINE void copy_first(uint8_t* to, const uint8_t* from, int size) {
  if constexpr (kPiece > 1) {
    if (size < kPiece) return copy_first<kPiece / 2>(to, from, size);
  }
  __builtin_memcpy(to, from, kPiece);
  if (kPiece > 1 && size > kPiece)
    __builtin_memcpy(to + size - kPiece, from + size - kPiece, kPiece);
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
