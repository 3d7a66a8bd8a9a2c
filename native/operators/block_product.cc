#include "operators/block_product.h"

#include <cstring>

namespace jq {
namespace {

constexpr size_t kOwnAxes = 4;

Shape batch_of(Spec spec) { return spec.shape.first(spec.shape.count - kOwnAxes); }
Shape own_axes(Spec spec) { return spec.shape.after(spec.shape.count - kOwnAxes); }
bool has_own_axes(Spec spec, std::initializer_list<int64_t> sizes) {
  return own_axes(spec) == Shape{sizes.begin(), sizes.size()};
}
bool is_absent(Spec spec) { return has_own_axes(spec, {1, 1, 1, 1}); }

void check_weights(const BlockWeights& weights, const Blocks& blocks) {
  require_type(weights.choice, kInt, "choice");
  require_type(weights.bias, kFloat, "bias");
  require(weights.result.type >= Type::kFloat16, "a result must be of floats");
  check_panels(weights.panels, weights.scales, weights.zero_points, blocks,
               divide_up(weights.columns, kPanelColumns));
  require(is_absent(weights.choice) && has_own_axes(weights.result, {1, 1, 1, weights.columns}) &&
              (is_absent(weights.bias) || own_axes(weights.bias) == own_axes(weights.result)),
          "a choice, a bias or a result has the wrong shape");
}

void split_batch_axes(BlockProductPlan& plan, Shape batch) {
  const auto has_rows = [&](size_t axis) {
    return std::all_of(plan.weights.begin(), plan.weights.end(), [&](const BlockWeights& w) {
      return w.panels.shape[axis] == 1 && w.scales.shape[axis] == 1 &&
             w.zero_points.shape[axis] == 1 && w.bias.shape[axis] == 1 &&
             (plan.rows_choose || w.choice.shape[axis] == 1);
    });
  };
  bool shares_choices = false;
  for (size_t axis = 0; axis < batch.count; ++axis)
    shares_choices |= batch[axis] > 1 && has_rows(axis);
  plan.rows_choose = !shares_choices;
  for (size_t axis = 0; axis < batch.count; ++axis) {
    (has_rows(axis) ? plan.row_axes : plan.matrix_axes).push_back(axis);
    (has_rows(axis) ? plan.rows : plan.matrices) *= batch[axis];
  }
}

// One pass: some rows, with the matrices at one place on the batch axes.
class Pass {
 public:
  Pass(const BlockProductPlan& plan, int64_t matrix, int64_t first_row, uint8_t* workspace)
      : plan_(plan),
        kernels_(*plan.kernels),
        matrix_(matrix),
        first_row_(first_row),
        rows_(count_rows()),
        tiles_(divide_up(rows_, kernels_.tile_rows)),
        workspace_(workspace),
        places_(reinterpret_cast<int64_t*>(workspace + plan.pass_rows * plan.row_bytes)),
        spills_(reinterpret_cast<Spill*>(places_ + plan.pass_rows)),
        outliers_(reinterpret_cast<Outlier*>(spills_ + plan.pass_rows * plan.row_spills)) {}

  int64_t rows() const { return rows_; }

  void run(Executor& executor) const {
    constexpr int64_t kCellsPerThread = 4, kLeastBandRows = 32, kMostBandRows = 128;
    executor.run(tiles_, [this](int64_t index) { quantize(index); });
    // A band of rows meets every strip in turn, and so stays in the cache of the thread that
    // quantized it. Few rows are one band, whose strips the threads share.
    const int64_t threads = executor.threads();
    const int64_t bands = std::max(
        std::min(round_up(divide_up(rows_, kMostBandRows), threads), rows_ / kLeastBandRows),
        std::min(tiles_, divide_up(threads * kCellsPerThread, plan_.strips)));
    executor.run(bands * plan_.strips, [this, bands](int64_t cell) {
      const int64_t band = cell / plan_.strips;
      multiply(cell % plan_.strips, tiles_ * band / bands, tiles_ * (band + 1) / bands);
    });
  }

 private:
  // The offset, in whole blocks of its own axes, of an index into some of the batch axes.
  int64_t offset_in(Spec operand, const std::vector<size_t>& axes, int64_t index) const {
    const Shape batch = batch_of(plan_.weights[0].result), own = batch_of(operand);
    int64_t offset = 0;
    for (auto axis = axes.rbegin(); index > 0; index /= batch[*axis], ++axis) {
      if (own[*axis] > 1) offset += index % batch[*axis] * Spec{kInt, own.after(*axis + 1)}.size();
    }
    return offset;
  }

  uint8_t* locate(const Tensor& operand, int64_t row = 0) const {
    const int64_t offset =
        offset_in(operand, plan_.matrix_axes, matrix_) + offset_in(operand, plan_.row_axes, row);
    return static_cast<uint8_t*>(operand.data) +
           offset * Spec{operand.type, own_axes(operand)}.bytes();
  }

  int32_t choice_of(const BlockWeights& weights, int64_t row) const {
    return *reinterpret_cast<const int32_t*>(locate(weights.choice, row));
  }

  // A pass ends where the workspace is full, or before a row that chose another matrix.
  int64_t count_rows() const {
    const int64_t most = std::min(plan_.pass_rows, plan_.rows - first_row_);
    for (int64_t count = 1; plan_.rows_choose && count < most; ++count) {
      for (const BlockWeights& weights : plan_.weights) {
        if (choice_of(weights, first_row_ + count) != choice_of(weights, first_row_)) return count;
      }
    }
    return most;
  }

  // The rows are dealt evenly, since a short tile is slower for each of its rows.
  int64_t first_of(int64_t tile) const { return rows_ * tile / tiles_; }

  RowTile tile_at(int64_t index) const {
    const int64_t first = first_of(index), rows = first_of(index + 1) - first;
    uint8_t* start = workspace_ + first * plan_.row_bytes;
    return {static_cast<int>(rows),
            reinterpret_cast<int8_t*>(start + rows * plan_.blocks.count * sizeof(RowBlock)),
            reinterpret_cast<RowBlock*>(start),
            plan_.row_outliers > 0 ? outliers_ + first * plan_.row_outliers : nullptr,
            plan_.row_spills > 0 ? spills_ + first * plan_.row_spills : nullptr};
  }

  void quantize(int64_t index) const {
    const RowTile tile = tile_at(index);
    const void* rows[kMaxTileRows];
    for (int64_t i = 0, row = first_of(index); i < tile.rows; ++i, ++row) {
      rows[i] = locate(plan_.input, first_row_ + row);
      places_[row] = offset_in(plan_.weights[0].result, plan_.row_axes, first_row_ + row);
    }
    kernels_.quantize_rows(rows, plan_.input.type, plan_.depth, plan_.blocks, tile);
  }

  WeightStrip strip_at(const BlockWeights& weights, int64_t column) const {
    const Shape shape = own_axes(weights.panels);
    const int64_t choice = choice_of(weights, first_row_);
    const int64_t panel =
        std::clamp<int64_t>(choice, 0, shape[0] - 1) * shape[1] + column / kPanelColumns;
    const int64_t panel_bytes = shape[2] * kLineBytes;
    const int64_t scale_lines = own_axes(weights.scales)[2],
                  parameter = panel * scale_lines * kPanelColumns;
    return {locate(weights.panels) + panel * panel_bytes,
            panel_bytes,
            static_cast<int>(std::min<int64_t>(kBlockColumns, weights.columns - column)),
            locate(weights.scales) + parameter * weights.scales.item_size(),
            scale_lines,
            weights.scales.type,
            is_absent(weights.zero_points)
                ? nullptr
                : reinterpret_cast<const int8_t*>(locate(weights.zero_points)) + parameter};
  }

  void multiply(int64_t strip_index, int64_t first_tile, int64_t end_tile) const {
    const BlockWeights* weights = &plan_.weights.back();
    while (weights->first_strip > strip_index) --weights;
    const int64_t column = (strip_index - weights->first_strip) * kBlockColumns;
    const WeightStrip strip = strip_at(*weights, column);
    alignas(kCacheLine) float totals[kMaxTileRows][kBlockColumns], bias[kBlockColumns] = {};
    // Finishing reads whole steps, which may reach past the last panel.
    if (strip.columns < kBlockColumns)
      std::memset(totals, 0, kernels_.tile_rows * sizeof totals[0]);
    const auto* biases = reinterpret_cast<const float*>(locate(weights->bias));
    if (own_axes(weights->bias).back() == weights->columns)
      std::copy_n(biases + column, strip.columns, bias);
    const Tensor& result = weights->result;
    uint8_t* const start = locate(result) + column * result.item_size();
    const int64_t row_bytes = weights->columns * result.item_size();
    const int64_t strip_bytes = strip.columns * result.item_size();
    for (int64_t index = first_tile; index < end_tile; ++index) {
      const RowTile tile = tile_at(index);
      const int64_t* places = places_ + first_of(index);
      void* results[kMaxTileRows];
      for (int i = 0; i < tile.rows; ++i) {
        uint8_t* own = start + places[i] * row_bytes;
        for (int64_t line = 0; line < strip_bytes; line += kCacheLine)
          __builtin_prefetch(own + line, 1);
        results[i] = own;
      }
      kernels_.multiply(tile, plan_.blocks, strip, totals[0]);
      if (tile.outliers && tile.outliers->code != 0)
        kernels_.add_outliers(tile.outliers, plan_.blocks, strip, totals[0]);
      kernels_.finish_rows(totals[0], tile.rows, bias, strip.columns, result.type, results);
    }
  }

  const BlockProductPlan& plan_;
  const BlockKernels& kernels_;
  const int64_t matrix_, first_row_, rows_, tiles_;
  uint8_t* const workspace_;
  int64_t* const places_;  // of each row in the results
  Spill* const spills_;
  Outlier* const outliers_;
};

}  // namespace

BlockCoding as_coding(int64_t bits, Shape numbers) {
  return numbers.count == 0 ? BlockCoding{bits}
                            : BlockCoding{bits, numbers[0] != 0, numbers.after(1)};
}

Blocks find_blocks(Spec panels, Spec scales, const BlockCoding& coding, int64_t depth) {
  constexpr int64_t kMaxOctets = (1 << 17) / kOctet;  // An offset times a row's sum fits an int32.
  const int64_t bits = coding.bits, factors = 1 + coding.has_offsets,
                scale_lines = own_axes(scales)[2];
  require(bits == 4 || bits == 6 || bits == 8, "bits must be 4, 6 or 8");
  // The odd last line of quad panels holds sums, which are not needed.
  const int64_t octets = own_axes(panels)[2] * 4 / bits, padded = octets * kOctet;
  const int64_t count = scales.type == Type::kInt16 ? scale_lines - padded / kSuperblock * factors
                                                    : scale_lines / factors;
  require(count > 0 && octets > 0 && octets / count <= kMaxOctets && depth <= padded &&
              (count == 1 || padded % (count * kBlockMultiple) == 0 ||
               (count % 2 == 0 && 2 * padded == count * kBlockMultiple)) &&
              (bits != 6 || octets % 2 == 0),
          "the blocks do not fit the depth");
  const Codes codes = bits == 4 ? Codes::kFourBits : bits == 6 ? Codes::kSixBits : Codes::kBytes;
  Blocks blocks = {static_cast<int>(bits), count, octets / count, codes, coding.has_offsets, {}};
  require(bits < 8 || !coding.has_offsets, "bytes take no offsets");
  if (coding.table.count == 0) return blocks;
  const auto [least, most] = std::minmax_element(coding.table.begin(), coding.table.end());
  require(bits == 4 && !coding.has_offsets && coding.table.count == sizeof blocks.table &&
              *least >= -INT8_MAX && *most <= INT8_MAX,
          "a table must have 16 entries from -127 to 127, for 4 bits without offsets");
  std::copy(coding.table.begin(), coding.table.end(), blocks.table);
  blocks.codes = *least >= -16 && *most < 16 ? Codes::kSmallTable : Codes::kTable;
  return blocks;
}

void check_panels(Spec codes, Spec scales, Spec zero_points, const Blocks& blocks, int64_t panels) {
  const int64_t matrices = own_axes(codes)[0], lines = own_axes(codes)[2];
  require_type(codes, Type::kInt8, "panels");
  require_type(zero_points, Type::kInt8, "zero points");
  const Type type = scales.type;
  const bool is_nested = type == Type::kInt16, is_joint = type == Type::kUint16;
  require(type >= Type::kFloat16 || is_nested || is_joint,
          "scales must be floats, uint16 or int16");
  const bool is_linear = blocks.codes != Codes::kTable && blocks.codes != Codes::kSmallTable;
  require((is_linear && !blocks.has_offsets && !is_nested) || (is_absent(zero_points) && !is_joint),
          "these weights take no zero points");
  require(!blocks.has_offsets || is_nested || type == Type::kFloat16,
          "offsets must be float16 or nested");
  const int64_t size = blocks.octets * kOctet, depth = blocks.count * size;
  require(!is_nested || (depth % kSuperblock == 0 && size <= kBlockMultiple),
          "nested parameters need whole superblocks of short blocks");
  const int64_t factors = 1 + blocks.has_offsets;
  const int64_t scale_lines =
      is_nested ? blocks.count + depth / kSuperblock * factors : blocks.count * factors;
  require(matrices > 0 && has_own_axes(codes, {matrices, panels, lines, kLineBytes}) &&
              lines * 4 / blocks.bits == blocks.count * blocks.octets,
          "the panels do not fit the result and the blocks");
  require(has_own_axes(scales, {matrices, panels, scale_lines, kPanelColumns}) &&
              (is_absent(zero_points) || own_axes(zero_points) == own_axes(scales)),
          "the parameters do not fit the panels");
}

void BlockProductPlan::run(Executor& executor, uint8_t* workspace) const {
  executor.settle_on(job.threads);
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t row = 0; row < rows;) {
      const Pass pass(*this, matrix, row, workspace);
      pass.run(executor);
      row += pass.rows();
    }
  }
}

BlockProductPlan prepare_block_product(const Backend& backend, int64_t threads, Tensors operands,
                                       Tensors results, const BlockCoding& coding,
                                       bool seeks_outliers) {
  require(results.count > 0 && operands.count == 1 + results.count * BlockWeights::kOperands,
          "the number of buffers is wrong");
  for (const Tensors tensors : {operands, results}) {
    for (const Tensor& tensor : tensors) {
      require(tensor.shape.count >= kOwnAxes && results[0].shape.count >= kOwnAxes,
              "a buffer has too few axes");
      require_broadcasts(batch_of(tensor), batch_of(results[0]));
    }
  }
  BlockProductPlan plan;
  plan.kernels = &backend.blocks, plan.input = operands[0], plan.depth = operands[0].shape.back();
  require(plan.input.type >= Type::kFloat16 && has_own_axes(plan.input, {1, 1, 1, plan.depth}),
          "the input must be rows of floats");
  plan.blocks = find_blocks(operands[1], operands[2], coding, plan.depth);
  const Shape batch = batch_of(results[0]);
  for (size_t i = 0; i < results.count; ++i) {
    const Tensors own = operands.after(1 + i * BlockWeights::kOperands);
    const int64_t columns = results[i].shape.back();
    plan.weights.push_back(
        {own[0], own[1], own[2], own[3], own[4], results[i], columns, plan.strips});
    check_weights(plan.weights.back(), plan.blocks);
    require(batch_of(results[i]) == batch, "the results' batch axes differ");
    plan.strips += divide_up(columns, kBlockColumns);
  }
  split_batch_axes(plan, batch);

  constexpr int64_t kMaxWorkspace = 2 << 20;
  const int64_t padded_depth =
      round_up(plan.blocks.count * plan.blocks.octets * kOctet, kBlockMultiple);
  plan.row_bytes = round_up(padded_depth + plan.blocks.count * sizeof(RowBlock), kCacheLine);
  const int64_t most_rows = std::max<int64_t>(kMaxTileRows, kMaxWorkspace / plan.row_bytes);
  plan.pass_rows = divide_up(plan.rows, divide_up(plan.rows, most_rows));
  // So many outliers at most fit in the sum of a block's magnitudes. One further entry ends a list.
  const int64_t block_outliers = plan.blocks.octets * kOctet / kOutlierRatioOfRows + 1;
  plan.row_outliers = seeks_outliers ? plan.blocks.count * block_outliers + 1 : 0;
  const bool spills = plan.kernels->spills && coding.bits == 8 && plan.blocks.count == 1;
  if (spills) plan.blocks.codes = Codes::kBytesWithSpills;
  plan.row_spills = spills ? padded_depth / kQuad + 1 : 0;
  plan.workspace_bytes =
      plan.pass_rows * (plan.row_bytes + sizeof(int64_t) + plan.row_spills * sizeof(Spill) +
                        plan.row_outliers * sizeof(Outlier));

  constexpr double kBytesPerCycle = 8;  // from memory
  const double weights = 1.0 * plan.matrices * plan.strips * kBlockColumns * padded_depth;
  const int64_t reads = plan.rows_choose ? std::min(plan.rows, own_axes(operands[1])[0]) : 1;
  plan.job.choose_threads(threads,
                          weights * (reads * coding.bits / 8.0 / kBytesPerCycle +
                                     1.0 * plan.rows / backend.product.products_per_cycle));
  return plan;
}

}  // namespace jq
