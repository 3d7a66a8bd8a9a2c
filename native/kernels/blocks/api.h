// What the kernels for float rows and weights in blocks offer. Data only, as in kernels/api.h.
//
// Weights are in "block panels" or "coded panels", which docs/storage.md defines. The kernels read
// them an octet, eight depths, at a time: one line of 4-bit codes, or two of bytes. So they also
// read "quad panels", as a single block. Codes of 6 bits take three lines for two octets.
#pragma once

#include "kernels/product/api.h"

namespace jq {

constexpr int kOctet = 2 * kQuad;
// Where there are several blocks, their depth is a multiple of this, or half of it.
constexpr int kBlockMultiple = 32;
// So many depths share the float16 factors of nested parameters.
constexpr int kSuperblock = 256;

// One block of one quantized row.
struct RowBlock {
  float scale;
  int32_t sum;     // of its codes
  int32_t start;   // of its products: it cancels the offset with which a kernel reads the weights
  float real_sum;  // It is the sum times the scale, which the weights' float offset multiplies.
};

// How the kernels read a weight's code.
enum class Codes {
  kFourBits,
  kSixBits,
  kBytes,
  kBytesWithSpills,  // The rows are one block, and the kernels `spill`.
  kTable,            // Four bits choose an entry of a table, from -127 to 127.
  kSmallTable,       // The same, with entries from -16 to 15.
};

// How weights and rows are cut along the depth, and what the weights' bits stand for.
struct Blocks {
  int bits;               // of a weight: 4, 6 or 8
  int64_t count, octets;  // The second is the depth of one block.
  Codes codes;
  // With these, a weight is its unsigned code times the block's scale, plus the block's offset.
  bool has_offsets;
  alignas(16) int8_t table[16];
};

// A number that is far greater than the rest of its block. It has a code of its own, so that the
// rest gets a finer scale. The outliers of one block share their scale.
struct Outlier {
  int32_t block, place;  // The second is its depth within the block.
  float scale;
  int8_t code;
  uint8_t row;
  bool ends_block;
};

// A code is an outlier if it exceeds so many times its block's mean magnitude. In a short block
// fewer numbers are at stake, and looking at each outlier costs more.
constexpr int kOutlierRatioOfRows = 10, kOutlierRatioOfBlocks = 20;

// Codes that were taken out of a row because they might saturate a sum of two products. They are
// multiplied apart, into the same exact sums.
struct Spill {
  uint32_t quad : 24, row : 8;
  int32_t codes;  // They are zeros at the end of a list.
};

// No instruction set has more rows in a tile.
constexpr int kMaxTileRows = 24;

// A few quantized rows, as [octet][row][depth] and [block][row]. Zeros pad the depth to a multiple
// of kBlockMultiple.
struct RowTile {
  int rows;
  int8_t* codes;
  RowBlock* blocks;
  // They lie in order, and are followed by one whose code is 0. If this is null, none are sought.
  Outlier* outliers;
  Spill* spills;  // It is null unless the codes are kBytesWithSpills.
};

// Up to kBlockColumns columns of one matrix. Its parameters lie as [panel][line][column].
struct WeightStrip {
  const uint8_t* panels;
  int64_t panel_bytes;
  int columns;
  const void* scales;
  int64_t scale_lines;        // of each panel
  Type scale_type;            // a float, uint16 for joint parameters, or int16 for nested ones
  const int8_t* zero_points;  // null if they are all zero
};

struct BlockKernels {
  int tile_rows;
  bool spills;

  void (*quantize_rows)(const void* const* rows, Type, int64_t depth, const Blocks&,
                        const RowTile&);
  // The totals lie as [row][kBlockColumns].
  void (*multiply)(const RowTile&, const Blocks&, const WeightStrip&, float* totals);
  void (*add_outliers)(const Outlier*, const Blocks&, const WeightStrip&, float* totals);
  // Adds a bias, which is padded to kBlockColumns, and rounds to the result's type.
  void (*finish_rows)(const float* totals, int rows, const float* bias, int columns, Type,
                      void* const* results);
};

}  // namespace jq
