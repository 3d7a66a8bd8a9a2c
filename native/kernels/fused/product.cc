// Products and convolutions: covers rows and columns with tiles of sums.
#include "kernels/fused/pack.h"
#include "kernels/fused/tile.h"

#if __has_include("matrix_unit.h")
#include "matrix_unit.h"
#endif

namespace jq::JQ_ISA {
namespace {

constexpr int kBlockWidth = kFusedVectors * kLanes;

// Computes as many tiles of kRows as fit, and the rest with fewer rows.
template <int kRows, int kVectors>
void multiply_tiles(const ProductRows& rows, const ByteStage& stage, int64_t column, int first,
                    uint8_t* const* outputs, int64_t output_column) {
  const uint8_t* weights = rows.weights + column / kBlockWidth * rows.block_bytes;
  for (; first + kRows <= rows.count; first += kRows) {
    I32 sums[kRows][kVectors];
    const uint8_t* inputs[kRows];
    JQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      inputs[row] = rows.inputs[first + row];
      JQ_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[row][i] = fields_at(stage, column + i * kLanes)[0];
    }
    add_steps(sums, inputs, rows.offsets, rows.steps, weights);
    finish_tile(sums, stage, column, outputs + first, output_column);
  }
  if constexpr (kRows > 1) {
    if (first == rows.count) return;
    constexpr int kFewer = kRows > 4 ? 4 : kRows > 2 ? 2 : 1;
    multiply_tiles<kFewer, kVectors>(rows, stage, column, first, outputs, output_column);
  }
}

template <int kVectors = kFusedVectors>
JQ_INLINE void multiply_columns(const ProductRows& rows, const ByteStage& stage, int64_t column,
                                uint8_t* const* outputs, int64_t output_column) {
  if constexpr (kVectors > 1) {
    if (rows.end_column - column <= (kVectors - 1) * kLanes) {
      return multiply_columns<kVectors - 1>(rows, stage, column, outputs, output_column);
    }
  }
  constexpr int kMaxRows = 8;  // Each row's address takes a register.
  constexpr int kRows = kFusedSums / kVectors < kMaxRows ? kFusedSums / kVectors : kMaxRows;
  multiply_tiles<kRows, kVectors>(rows, stage, column, 0, outputs, output_column);
}

void multiply_rows(const ProductRows& given, const ByteStage& stage) {
  ProductRows rows = given;
  const uint8_t* ends[kBlockRows];
  if constexpr (kStagedCodeBytes > 0) stage_steps(given, ends), rows.inputs = ends;
  for (int64_t column = rows.first_column; column < rows.end_column; column += kBlockWidth) {
    store_block<kBlockWidth>(rows, column, [&](uint8_t* const* outputs, int64_t at) JQ_LAMBDA {
      multiply_columns(rows, stage, column, outputs, at);
    });
  }
}

constexpr int kWholeTiles = 24;
constexpr FusedProduct kInRegisters = {kLanes,
                                       kStepDepth,
                                       kBlockWidth,
                                       sizeof(StepWeight),
                                       kDepthMultiple,
                                       kStagedCodeBytes * kBlockRows,
                                       kWholeTiles,
                                       kFusedProductsPerCycle,
                                       pack_blocks<kBlockWidth>,
                                       multiply_rows};

}  // namespace

const FusedProduct* select_fused_product([[maybe_unused]] int64_t rows,
                                         [[maybe_unused]] int64_t depth) {
#if __has_include("matrix_unit.h")
  if (suits_matrix_unit(rows, depth)) return &kOnMatrixUnit;
#endif
  return &kInRegisters;
}

}  // namespace jq::JQ_ISA
