// Transposes a matrix by squares whose rows are 16 bytes, which every instruction set can zip.
#include <utility>

#include "fused.h"

namespace jq::JQ_ISA {
namespace {

// Takes from a and b in turn, from lane kFirst on.
template <int kFirst, class Row, int... kLane>
JQ_INLINE Row zip(Row a, Row b, std::integer_sequence<int, kLane...>) {
  return Row{(kLane % 2 ? b[kFirst + kLane / 2] : a[kFirst + kLane / 2])...};
}

template <class Item, class Row>
void transpose_squares(const Transposition& shared) {
  constexpr int kSide = sizeof(Row) / sizeof(Item), kHalf = kSide / 2;
  constexpr std::make_integer_sequence<int, kSide> kAll;
  const Transposition matrix = shared;  // a copy, which stores of bytes cannot alias
  // The last square along each axis overlaps the one before it.
  const auto start = [](int64_t at, int64_t size)
                         JQ_LAMBDA { return at < size - kSide ? at : size - kSide; };
  for (int64_t down = 0; down < matrix.rows; down += kSide) {
    for (int64_t across = 0; across < matrix.columns; across += kSide) {
      const int64_t row = start(down, matrix.rows), column = start(across, matrix.columns);
      const uint8_t* from = matrix.from + column * matrix.from_stride + row * int{sizeof(Item)};
      uint8_t* to = matrix.to + row * matrix.to_stride + column * int{sizeof(Item)};
      Row square[kSide], zipped[kSide];
      JQ_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = load_as<Row>(from + i * matrix.from_stride);
      JQ_UNROLL
      for (int round = 1; round < kSide; round *= 2) {
        JQ_UNROLL
        for (int i = 0; i < kHalf; ++i) {
          zipped[2 * i] = zip<0>(square[i], square[i + kHalf], kAll);
          zipped[2 * i + 1] = zip<kHalf>(square[i], square[i + kHalf], kAll);
        }
        JQ_UNROLL
        for (int i = 0; i < kSide; ++i) square[i] = zipped[i];
      }
      JQ_UNROLL
      for (int i = 0; i < kSide; ++i) store_as(to + i * matrix.to_stride, square[i]);
    }
  }
}

}  // namespace

void transpose(const Transposition& matrix, int item_size) {
  using Narrow = uint8_t __attribute__((vector_size(Transposition::kLeastBytes)));
  using Wide = uint16_t __attribute__((vector_size(Transposition::kLeastBytes)));
  item_size == 1 ? transpose_squares<uint8_t, Narrow>(matrix)
                 : transpose_squares<uint16_t, Wide>(matrix);
}

}  // namespace jq::JQ_ISA
