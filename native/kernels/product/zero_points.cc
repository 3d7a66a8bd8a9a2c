// The terms that zero points add to a product of raw codes.
#include "product.h"

namespace jq::JQ_ISA {

void sum_rows(const ByteMatrix& matrix, int32_t* sums) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const uint8_t* codes = matrix.data + row * matrix.stride;
    int32_t sum = 0;
    for (int64_t i = 0; i < matrix.columns; ++i)
      sum += static_cast<uint8_t>(codes[i] ^ matrix.flip);
    sums[row] = sum;
  }
}

// Unsigned, since only the finished sum is sure to fit in an int32.
void correct(const Correction& shared, int rows, int columns, int32_t* sums) {
  const Correction terms = shared;
  for (int column = 0; column < columns; column += kLanes) {
    const U32 first = load_as<U32>(terms.column_terms[0] + column);
    const U32 second = load_as<U32>(terms.column_terms[1] + column);
    for (int row = 0; row < rows; ++row) {
      int32_t* sum = sums + row * kBlockColumns + column;
      store_as(sum, load_as<U32>(sum) + first * bit_cast<U32>(splat(terms.row_terms[0][row])) +
                        second * bit_cast<U32>(splat(terms.row_terms[1][row])));
    }
  }
}

}  // namespace jq::JQ_ISA
