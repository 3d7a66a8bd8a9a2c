// Convolutions. A matrix product is one whose images have a single pixel.
//
// All operands have one rank. The last four axes are NHWC for the input and the result. The axes
// before them broadcast, and the parameters broadcast to the result.
#pragma once

#include "runtime/broadcast.h"
#include "runtime/dispatch.h"
#include "runtime/pixel_table.h"

namespace jq {

// The weights' last four axes are HWIO, or (groups, panels, lines, 64) as in kernels/product/api.h.
enum class WeightFormat { kHwio, kQuadPanels };

struct ProductOperands {
  Spec input;
  Tensor input_scale, input_zero_point, weights, weight_scale, weight_zero_point;
  Tensor bias, scale, zero_point;
  Tensor bias_high;  // Only an input of int16 has it. The whole bias is `bias + 2^32 * bias_high`.
};

struct ProductOptions : CodeOptions {
  WindowOptions windows = {};
  int64_t groups = 1;
  WeightFormat format = WeightFormat::kHwio;
  float low = 0, high = 0;  // These are the activation's real bounds.
};

// How a single call shares its work if the fused kernels take it. Otherwise its job has no count.
struct FusedWork {
  Grid grid;
  Job job;
  // These are offsets into the scratch memory.
  int64_t columns_at, weights_at, panels_at, padded_at, codes_at, staged_at, offsets_at;
};

// Its scratch memory is bounded for each thread, whatever the number of rows and columns.
struct ProductPlan {
  void run(Executor&, const void* input, const void* weights, void* result) const;

  const ProductKernels* kernels;
  // It is null unless the types, shapes and rounding suit these kernels. They also need weights
  // with no zero point, and multipliers that `prepare_stage` accepts.
  const FusedKernels* fused = nullptr;
  const FinishKernel *finish = nullptr, *quick_finish = nullptr;
  const WideFinishKernel* wide_finish = nullptr;  // It serves an input of int16 instead.
  int64_t input_size, weight_size;                // of a code, in bytes
  Windows windows;                                // They count the channels in bytes.
  WeightFormat format;
  CodeRange range;
  Rounding rounding;
  float low, high;
  bool input_is_signed, weights_are_signed, result_is_signed, gives_codes, is_depthwise,
      has_few_rows = false;
  bool has_whole_codes = false;  // An input of int16 is not multiplied a byte at a time.
  bool folds_zero_point;  // One for all rows goes into the bias. Others take a pass of their own.
  int64_t groups, columns, group_columns, group_channels, depth, panel_bytes, item_size;
  // A batch is the rows that share their weights, and whose images follow each other in memory.
  int64_t batches = 1, batch_rows = 1;
  int64_t rows_per_stage = 1;  // So many consecutive rows share the parameters of their finish.
  Broadcast images, weights;   // by batch
  Parameter input_scale, input_zero_point;                                        // by row
  Parameter weight_scale, weight_zero_point, bias, bias_high, scale, zero_point;  // by element

  FusedWork fused_work;
  Grid grid;
  Job job;
  PixelLayout pixels;  // Only a depthwise plan has this.
  // These are offsets into the scratch memory.
  int64_t rows_at, patches_at, planes_at, patch_stride, weights_at, weight_planes_at, sums_at;
};

ProductPlan prepare_product(const Backend&, int64_t threads, const ProductOperands&, Spec result,
                            const ProductOptions&);

}  // namespace jq
