// Takes float rows to codes, block by block, and totals back to float rows.
#include "blocks.h"
#include "kernels/blocks/row_scale.h"

namespace jq::JQ_ISA {
namespace {

constexpr int kPieceVectors = kBlockMultiple / kLanes;

// Loads kBlockMultiple floats, with zeros past the row's end.
template <class In>
JQ_INLINE void load_piece(const In* row, int64_t at, int64_t depth, F32* piece) {
  In padded[kBlockMultiple];
  const bool is_cut = depth - at < kBlockMultiple;
  if (__builtin_expect(is_cut, false)) {
    __builtin_memset(padded, 0, sizeof padded);
    if (at < depth) __builtin_memcpy(padded, row + at, (depth - at) * sizeof(In));
  }
  const In* from = is_cut ? padded : row + at;
  JQ_UNROLL
  for (int i = 0; i < kPieceVectors; ++i) piece[i] = load(from + i * kLanes);
}

template <class Combiner>
JQ_INLINE int32_t fold_integers(I32 lanes, Combiner combine) {
  const F32 folded = fold_lanes(bit_cast<F32>(lanes), [&](F32 a, F32 b) JQ_LAMBDA {
    return bit_cast<F32>(combine(bit_cast<I32>(a), bit_cast<I32>(b)));
  });
  return load_as<int32_t>(&folded);
}

template <class In>
JQ_INLINE float measure_block(const In* row, int64_t begin, int64_t end, int64_t depth) {
  I32 greatest = splat(0);  // The bits of magnitudes are in their order, with NaN last.
  for (int64_t at = begin; at < end; at += kBlockMultiple) {
    F32 piece[kPieceVectors];
    load_piece(row, at, depth, piece);
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; ++i)
      greatest = max(greatest, bit_cast<I32>(piece[i]) & INT32_MAX);
  }
  return row_scale(fold_integers(greatest, [](I32 a, I32 b) JQ_LAMBDA { return max(a, b); }));
}

// Gives the sum of the codes. They are zero under a scale of NaN.
template <class In>
JQ_INLINE int32_t quantize_block(const In* row, int64_t begin, int64_t end, int64_t depth,
                                 float scale, int8_t* to, int rows) {
  I32 sum = splat(0);
  for (int64_t at = begin; at < end; at += kBlockMultiple) {
    F32 piece[kPieceVectors];
    I32 codes[kPieceVectors];
    uint8_t bytes[kBlockMultiple];
    load_piece(row, at, depth, piece);
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; ++i)
      sum += codes[i] = scale == scale ? round_half_even(piece[i] / scale) : splat(0);
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; i += kUnroll) store(bytes + i * kLanes, codes + i);
    JQ_UNROLL
    for (int i = 0; i < kBlockMultiple; i += kOctet)
      __builtin_memcpy(to + (at + i) * rows, bytes + i, kOctet);
  }
  return fold_integers(sum, [](I32 a, I32 b) JQ_LAMBDA { return a + b; });
}

template <class In>
void quantize_as(const void* const* rows, int64_t depth, const Blocks blocks, const RowTile tile) {
  const int64_t size = blocks.octets * kOctet;
  const int32_t offset = blocks.bits == 4 ? kNibbleOffset : kByteOffset;
  for (int index = 0; index < tile.rows; ++index) {
    const In* row = static_cast<const In*>(rows[index]);
    RowBlock* const first = tile.blocks + index;
    // All scales come first, since the codes would wait long for each.
    for (int64_t i = 0; i < blocks.count; ++i)
      first[i * tile.rows].scale = measure_block(row, i * size, (i + 1) * size, depth);
    for (int64_t i = 0; i < blocks.count; ++i) {
      RowBlock& block = first[i * tile.rows];
      block.sum = quantize_block(row, i * size, (i + 1) * size, depth, block.scale,
                                 tile.codes + index * kOctet, tile.rows);
      block.start = -offset * block.sum;
    }
  }
}

template <class Out>
void finish_as(const float* totals, const float* bias, int columns, void* result) {
  for (int at = 0; at < columns; at += kPanelColumns) {
    F32 panel[kPanelVectors];
    JQ_UNROLL
    for (int i = 0; i < kPanelVectors; ++i)
      panel[i] = load(totals + at + i * kLanes) + load(bias + at + i * kLanes);
    store_panel(static_cast<Out*>(result) + at, panel,
                columns - at < kPanelColumns ? columns - at : kPanelColumns);
  }
}

}  // namespace

void quantize_rows(const void* const* rows, Type type, int64_t depth, const Blocks& blocks,
                   const RowTile& tile) {
  (type == Type::kFloat32   ? quantize_as<float>
   : type == Type::kFloat16 ? quantize_as<Float16>
                            : quantize_as<Bfloat16>)(rows, depth, blocks, tile);
}

void finish_row(const float* totals, const float* bias, int columns, Type type, void* result) {
  (type == Type::kFloat32   ? finish_as<float>
   : type == Type::kFloat16 ? finish_as<Float16>
                            : finish_as<Bfloat16>)(totals, bias, columns, result);
}

}  // namespace jq::JQ_ISA
