#include "product.h"

namespace jq::JQ_ISA {

static_assert(kBlockRows % kTileRows == 0);

// The layout is [tile][chunk][row]. What follows a row's last code meets only zero weights.
void stage_rows(const ByteMatrix& shared, uint8_t* staged) {
  const ByteMatrix matrix = shared;  // a copy, which stores of bytes cannot alias
  constexpr int kTileChunkBytes = kTileRows * kChunk * kStagedWidth;
  const int64_t chunks = (matrix.columns + kChunk - 1) / kChunk;
  for (int row = 0; row < matrix.rows; ++row) {
    const uint8_t* from = matrix.data + row * matrix.stride;
    uint8_t* tile = staged + row / kTileRows * chunks * kTileChunkBytes;
    for (int64_t chunk = 0; chunk < chunks; ++chunk, tile += kTileChunkBytes) {
      const uint8_t* codes = from + chunk * kChunk;
      if (const int64_t readable = matrix.end - codes; __builtin_expect(readable < kChunk, false)) {
        uint8_t last[kChunk] = {};
        __builtin_memcpy(last, codes, readable);
        stage_chunk(last, matrix.flip, tile, row % kTileRows);
      } else {
        stage_chunk(codes, matrix.flip, tile, row % kTileRows);
      }
    }
  }
}

void multiply(const BlockProduct& block) { multiply_block(block); }

}  // namespace jq::JQ_ISA
