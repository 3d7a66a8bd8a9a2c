// Applies a ByteStage to sums in registers.
#pragma once

#include "column_rescaler.h"
#include "fused.h"
#include "kernels/float64_ratio.h"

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

// The rescalers of the modes that are no fixed point, alike on every instruction set.
struct HalfEvenRescaler {
  F32 factor;

  JQ_INLINE explicit HalfEvenRescaler(ColumnFields fields) : factor(bit_cast<F32>(fields[1])) {}
  JQ_INLINE I32 operator()(I32 sum) const {
    return round_half_even(clamp(to_float(sum) * factor, splat(-512.0f), splat(512.0f)));
  }
  static JQ_INLINE Bytes pack(const I32* four, int16_t zero_point) {
    return pack_bytes(four, zero_point);
  }
};

struct Float64Rescaler : Float64Ratio {
  JQ_INLINE explicit Float64Rescaler(ColumnFields fields)
      : Float64Ratio{{bit_cast<F32>(fields[1]), bit_cast<F32>(fields[2]), bit_cast<F32>(fields[3])},
                     fields[4]} {}
  static JQ_INLINE Bytes pack(const I32* four, int16_t zero_point) {
    return pack_bytes(four, zero_point);
  }
};

// Like `with_rescaler`, for every mode of a depthwise kernel.
template <class Finish>
JQ_INLINE void with_depthwise_rescaler(const ByteStage& stage, Finish finish) {
  if (stage.rounding == Rounding::kHalfEven) return finish(Tag<HalfEvenRescaler>{});
  with_rescaler(stage, finish);
}

template <class Finish>
JQ_INLINE void with_product_rescaler(const ByteStage& stage, Finish finish) {
  if (stage.rounding == Rounding::kFloat64) return finish(Tag<Float64Rescaler>{});
  with_depthwise_rescaler(stage, finish);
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
template <int kVectors, class Register>
JQ_INLINE void store_part(uint8_t* to, Register bytes, int first) {
#if defined(__ARM_NEON)  // GCC would take a half through the stack.
  if constexpr (kVectors == 2 && sizeof bytes == 16)
    return vst1_u8(to, first == 0 ? vget_low_u8(bytes) : vget_high_u8(bytes));
#endif
  if constexpr (kVectors == 3) {
    store_part<2>(to, bytes, first);
    store_part<1>(to + 2 * kLanes, bytes, first + 2);
  } else {
    using Part = typename ByteVector<kVectors * kLanes>::Type;
    store_as(to, load_as<Part>(reinterpret_cast<const uint8_t*>(&bytes) + first * kLanes));
  }
}

}  // namespace jq::JQ_ISA
