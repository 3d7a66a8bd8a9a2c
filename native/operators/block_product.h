// Products of float rows and one or more matrices in blocks, which share the quantized rows.
//
// Every operand has the same batch axes, which broadcast, and then four of its own:
//
//   rows         1, 1, 1, depth
//   panels       matrices, panels, lines, 64
//   scales       matrices, panels, lines of parameters, 16
//   zero points  as the scales, or 1, 1, 1, 1 if there are none
//   choice       1, 1, 1, 1: which of the matrices to take
//   bias         1, 1, 1, columns, or 1, 1, 1, 1 if there is none
//   result       1, 1, 1, columns
#pragma once

#include <vector>

#include "kernels/blocks/api.h"
#include "runtime/dispatch.h"
#include "runtime/executor.h"

namespace jq {

// What the bits of all the weights stand for, as in `Blocks`.
struct BlockCoding {
  int64_t bits;
  bool has_offsets = false;
  Shape table = {};
};

// The numbers, if there are any, say whether the weights have offsets, and go on with their table.
BlockCoding as_coding(int64_t bits, Shape numbers);
// These two check some weights, whose last four axes are those above.
Blocks find_blocks(Spec panels, Spec scales, const BlockCoding&, int64_t depth);
void check_panels(Spec codes, Spec scales, Spec zero_points, const Blocks&, int64_t panels);

struct BlockWeights {
  static constexpr size_t kOperands = 5;
  Tensor panels, scales, zero_points, choice, bias, result;
  int64_t columns, first_strip;
};

struct BlockProductPlan {
  const BlockKernels* kernels;
  Tensor input;
  std::vector<BlockWeights> weights;
  Blocks blocks;
  int64_t depth, strips = 0;
  // The result's batch axes, split into those that only the rows vary along, and the others. If
  // each row has its own choice, neighbours that chose alike are still multiplied together.
  bool rows_choose = false;
  std::vector<size_t> row_axes, matrix_axes;
  int64_t rows = 1, matrices = 1;
  // So many rows are quantized at a time, into a workspace of so many bytes.
  int64_t pass_rows, row_bytes, workspace_bytes;
  // After the rows, it has room for so many outliers and spills for each, and for their places.
  int64_t row_outliers, row_spills;
  Job job;

  void run(Executor&, uint8_t* workspace) const;
};

// The operands are the rows, and then kOperands for each result. The target's first version seeks
// no outliers.
BlockProductPlan prepare_block_product(const Backend&, int64_t threads, Tensors operands,
                                       Tensors results, const BlockCoding&, bool seeks_outliers);

}  // namespace jq
