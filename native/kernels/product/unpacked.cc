// Multiplies a few rows by weights as they lie. Packing them would take longer than the product.
#include "product.h"

namespace jq::JQ_ISA {
namespace {

// The cache lines of so many depths fit in one set of the L1 cache, whatever their stride, and
// leave room there for the sums.
constexpr int kDepths = 4;

template <class Weight>
JQ_INLINE void add_block(const uint8_t* const* lines, int column, const int16_t* codes,
                         int32_t* sums) {
  for (int at = column; at < column + kBlockColumns; at += 4 * kLanes, sums += 4 * kLanes) {
    const auto line = [&](int i)
                          JQ_LAMBDA { return reinterpret_cast<const Weight*>(lines[i] + at); };
    I32 four[4];
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = load(sums + i * kLanes);
    JQ_UNROLL
    for (int i = 0; i < kDepths; i += 2) add_lines(four, line(i), line(i + 1), codes + i);
    JQ_UNROLL
    for (int i = 0; i < 4; ++i) store_as(sums + i * kLanes, four[i]);
  }
}

[[maybe_unused]] JQ_INLINE void put_in_order(int32_t* sums, int64_t count) {
  for (int32_t dealt[4][kLanes]; count > 0; count -= 4 * kLanes, sums += 4 * kLanes) {
    __builtin_memcpy(dealt, sums, sizeof dealt);
    for (int i = 0; i < kLanes; ++i) {
      for (int j = 0; j < 4; ++j) sums[4 * i + j] = dealt[j][i];
    }
  }
}

template <class Weight>
void multiply_as(const UnpackedProduct product) {
  const ByteMatrix weights = product.weights;
  for (int64_t depth = 0; depth < weights.rows; depth += kDepths) {
    const uint8_t* lines[kDepths];
    for (int i = 0; i < kDepths; ++i) {
      lines[i] = weights.data + (depth + i < weights.rows ? depth + i : depth) * weights.stride;
    }
    int32_t* sums = product.sums;
    for (int column = 0; column < weights.columns; column += kBlockColumns) {
      uint8_t last[kDepths][kBlockColumns];
      const uint8_t* last_lines[kDepths];
      const bool is_cut =
          weights.end - lines[0] < (kDepths - 1) * weights.stride + column + kBlockColumns;
      for (int i = 0; i < kDepths; ++i) {
        // Each line is on a page of its own, where the processor would not look ahead.
        prefetch<kToL2>(lines[i] + column, kDepths * weights.stride);
        if (!is_cut) continue;
        const int64_t left = weights.columns - column;
        __builtin_memset(last[i], 0, kBlockColumns);
        copy_short(last[i], lines[i] + column, left < kBlockColumns ? left : kBlockColumns);
        last_lines[i] = last[i];
      }
      for (int row = 0; row < product.rows; ++row, sums += kBlockColumns) {
        add_block<Weight>(is_cut ? last_lines : lines, is_cut ? 0 : column,
                          product.codes + row * product.code_stride + depth, sums);
      }
    }
  }
}

}  // namespace

void multiply_unpacked(const UnpackedProduct& product) {
  static_assert(kDepthMultiple % kDepths == 0);
  const int64_t blocks = (product.weights.columns + kBlockColumns - 1) / kBlockColumns;
  const int64_t count = blocks * product.rows * kBlockColumns;
  __builtin_memset(product.sums, 0, count * sizeof(int32_t));
  (product.is_signed ? multiply_as<int8_t> : multiply_as<uint8_t>)(product);
  if constexpr (kDealsColumns) put_in_order(product.sums, count);
}

}  // namespace jq::JQ_ISA
