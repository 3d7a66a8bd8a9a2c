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

// One block of a row.
template <class In>
struct Block {
  const In* row;
  int64_t begin, end, depth;

  // Calls visit(piece, its depth) for each piece in turn.
  template <class Visit>
  JQ_INLINE void for_each_piece(Visit visit) const {
    for (int64_t at = begin; at < end; at += kBlockMultiple) {
      F32 piece[kPieceVectors];
      load_piece(row, at, depth, piece);
      visit(piece, at);
    }
  }
};

// The bits of magnitudes are in their order, with NaN last.
JQ_INLINE I32 magnitude_bits(F32 x) { return bit_cast<I32>(x) & INT32_MAX; }
JQ_INLINE int32_t sum_of(I32 lanes) {
  return fold_integers(lanes, [](I32 a, I32 b) JQ_LAMBDA { return a + b; });
}

// The next two functions take each vector of floats through filter(vector, its depth).
constexpr auto kAsItIs = [](F32 x, int64_t) JQ_LAMBDA { return x; };

template <class In, class Filter>
JQ_INLINE float measure_block(const Block<In>& block, Filter filter) {
  I32 greatest = splat(0);
  block.for_each_piece([&](const F32* piece, int64_t at) JQ_LAMBDA {
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; ++i)
      greatest = max(greatest, magnitude_bits(filter(piece[i], at + i * kLanes)));
  });
  return row_scale(fold_integers(greatest, [](I32 a, I32 b) JQ_LAMBDA { return max(a, b); }));
}

struct CodeSums {
  int32_t of_codes, of_magnitudes;
};

// The codes are zero under a scale of NaN.
template <class In, class Filter>
JQ_INLINE CodeSums quantize_block(const Block<In>& block, Filter filter, float scale, int8_t* to,
                                  int rows) {
  I32 sum = splat(0), positive = splat(0);
  block.for_each_piece([&](const F32* piece, int64_t at) JQ_LAMBDA {
    I32 codes[kPieceVectors];
    uint8_t bytes[kBlockMultiple];
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; ++i) {
      const F32 x = filter(piece[i], at + i * kLanes);
      sum += codes[i] = scale == scale ? round_half_even(x / scale) : splat(0);
      positive += max(codes[i], splat(0));
    }
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; i += kUnroll) store(bytes + i * kLanes, codes + i);
    JQ_UNROLL
    for (int i = 0; i < kBlockMultiple; i += kOctet)
      __builtin_memcpy(to + (at + i) * rows, bytes + i, kOctet);
  });
  const int32_t of_codes = sum_of(sum);
  return {of_codes, 2 * sum_of(positive) - of_codes};
}

// Subnormal numbers count as zeros, since some devices flush them.
template <class In>
JQ_INLINE int32_t count_nonzero(const Block<In>& block) {
  constexpr int32_t kGreatestSubnormal = 0x007fffff;
  I32 count = splat(0);
  block.for_each_piece([&](const F32* piece, int64_t) JQ_LAMBDA {
    JQ_UNROLL
    for (int i = 0; i < kPieceVectors; ++i)
      count -= (kGreatestSubnormal - magnitude_bits(piece[i])) >> 31;
  });
  return sum_of(count);
}

// Lists the block's codes above `limit` from `next` on, and quantizes anew what they leave of its
// floats. Returns the end of the list.
template <class In>
__attribute__((noinline)) Outlier* take_out_outliers(const Block<In> block, int32_t limit,
                                                     const Outlier shared, Outlier* next,
                                                     RowBlock& rest, int8_t* to, int rows) {
  const float scale = shared.scale;
  const int32_t candidate = bit_cast<int32_t>(limit * scale);  // This spares most divisions.
  const auto without_outliers = [=](auto note) JQ_LAMBDA {
    return [=](F32 x, int64_t at) JQ_LAMBDA {
      if (__builtin_expect(!any_negative(candidate - magnitude_bits(x)), true)) return x;
      const I32 all = round_half_even(x / scale), codes = all & (limit - max(all, -all)) >> 31;
      note(codes, at);
      return F32(x - to_float(codes) * scale);
    };
  };
  Outlier* const first = next;
  const auto list = [&](I32 codes, int64_t at) JQ_LAMBDA {
    int32_t lanes[kLanes];
    store_as(lanes, codes);
    JQ_ROLLED
    for (int lane = 0; lane < kLanes; ++lane) {
      *next = shared, next->place = at + lane - block.begin, next->code = lanes[lane];
      next += lanes[lane] != 0;
    }
  };
  rest.scale = measure_block(block, without_outliers(list));
  const auto ignore = [](I32, int64_t) JQ_LAMBDA {};
  rest.sum = quantize_block(block, without_outliers(ignore), rest.scale, to, rows).of_codes;
  if (next != first) next[-1].ends_block = true;
  return next;
}

template <class In>
void quantize_as(const void* const* rows, int64_t depth, int64_t count, int64_t size,
                 const RowTile tile) {
  const int32_t ratio = count == 1 ? kOutlierRatioOfRows : kOutlierRatioOfBlocks;
  Outlier* outliers = tile.outliers;
  for (uint8_t row = 0; row < tile.rows; ++row) {
    const auto block_at = [&](int64_t i) JQ_LAMBDA {
      return Block<In>{static_cast<const In*>(rows[row]), i * size, (i + 1) * size, depth};
    };
    int8_t* const codes = tile.codes + row * kOctet;
    // All scales come first, since the codes would wait long for each.
    for (int32_t i = 0; i < count; ++i)
      tile.blocks[i * tile.rows + row].scale = measure_block(block_at(i), kAsItIs);
    for (int32_t i = 0; i < count; ++i) {
      RowBlock& own = tile.blocks[i * tile.rows + row];
      const CodeSums sums = quantize_block(block_at(i), kAsItIs, own.scale, codes, tile.rows);
      own.sum = sums.of_codes;
      // The mean leaves out the zeros and the greatest code, which is the last one at these scales.
      const int32_t bound = ratio * (sums.of_magnitudes - kMaxRowCode);
      if (outliers && own.scale > kLeastRowScale && bound >= 0 &&
          bound < kMaxRowCode * (size - 1)) {
        if (const int32_t others = count_nonzero(block_at(i)) - 1; bound < kMaxRowCode * others) {
          outliers =
              take_out_outliers(block_at(i), bound / others, {i, 0, own.scale, 0, row, false},
                                outliers, own, codes, tile.rows);
        }
      }
    }
  }
  if (outliers) *outliers = {};
}

// Takes each block of kBlockMultiple codes as two, which share its scale.
void halve_blocks(const RowTile& tile, int64_t count) {
  constexpr int kHalf = kBlockMultiple / 2;
  for (int64_t block = count - 1; block >= 0; --block) {
    for (int row = 0; row < tile.rows; ++row) {
      const int8_t* codes = tile.codes + block * kBlockMultiple * tile.rows + row * kOctet;
      int32_t first = 0;
      for (int i = 0; i < kOctet; ++i) first += codes[i] + codes[tile.rows * kOctet + i];
      const RowBlock whole = tile.blocks[block * tile.rows + row];
      tile.blocks[2 * block * tile.rows + row] = {whole.scale, first, 0, 0};
      tile.blocks[(2 * block + 1) * tile.rows + row] = {whole.scale, whole.sum - first, 0, 0};
    }
  }
  for (Outlier* own = tile.outliers; own && own->code != 0; ++own) {
    own->ends_block = own->ends_block || own->place / kHalf != own[1].place / kHalf;
    own->block = 2 * own->block + own->place / kHalf, own->place %= kHalf;
  }
}

// Derives from the codes what the kernel of these weights needs.
template <class Tile>
void prepare_for_weights(const Tile& tile, const Blocks& blocks) {
  const int32_t offset = blocks.has_offsets ? 0 : offset_of(blocks.codes, kByteOffset);
  for (RowBlock* own = tile.blocks; own < tile.blocks + blocks.count * tile.rows; ++own)
    own->start = -offset * own->sum, own->real_sum = own->sum * own->scale;
  if constexpr (kSpills) {
    if (tile.spills) spill_pairs(tile, blocks.octets);
  }
}

template <class Out>
void finish_as(const float* totals, int rows, const float* bias, int columns,
               void* const* results) {
  for (int row = 0; row < rows; ++row, totals += kBlockColumns) {
    Out* result = static_cast<Out*>(results[row]);
    for (int at = 0; at < columns; at += kStep) {
      F32 step[kUnroll];
      JQ_UNROLL
      for (int i = 0; i < kUnroll; ++i)
        step[i] = load(totals + at + i * kLanes) + load(bias + at + i * kLanes);
      store_within(result + at, step, columns - at);
    }
  }
}

}  // namespace

void quantize_rows(const void* const* rows, Type type, int64_t depth, const Blocks& blocks,
                   const RowTile& tile) {
  const bool are_halves = blocks.count > 1 && blocks.octets * kOctet < kBlockMultiple;
  (type == Type::kFloat32   ? quantize_as<float>
   : type == Type::kFloat16 ? quantize_as<Float16>
                            : quantize_as<Bfloat16>)(rows, depth, blocks.count >> are_halves,
                                                     blocks.octets * kOctet << are_halves, tile);
  if (are_halves) halve_blocks(tile, blocks.count / 2);
  prepare_for_weights(tile, blocks);
}

void finish_rows(const float* totals, int rows, const float* bias, int columns, Type type,
                 void* const* results) {
  (type == Type::kFloat32   ? finish_as<float>
   : type == Type::kFloat16 ? finish_as<Float16>
                            : finish_as<Bfloat16>)(totals, rows, bias, columns, results);
}

}  // namespace jq::JQ_ISA
