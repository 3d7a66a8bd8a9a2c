// What the CUDA kernels offer to their handlers. Each function only enqueues work on the stream, so
// that XLA can capture it.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/api.h"

namespace jq::cuda {

constexpr int kMaxRank = 32, kMaxOperands = 7;

// The input and the parameters, broadcast over the result. Neighbouring axes on which each operand
// is repeated or stored alike are merged. The innermost axis comes first.
struct Layout {
  int64_t size;
  int rank;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxOperands][kMaxRank];  // the input's are first
  const void* input;
  int32_t* parameters[kMaxOperands - 1];
  void* output;
  CodeRange range;
};

struct Call {
  cudaStream_t stream;
  Layout layout;
  Type input, output;
  Rounding rounding;
};

// Null stands for a combination of types and rounding that has no kernel.
using Launch = void (*)(const Call&);

Launch select_quantize(const Call&);
Launch select_dequantize(const Call&);
Launch select_requantize(const Call&);
Launch select_output_stage(const Call&);
Launch select_fake_quantize(const Call&);
// Their two parameters are results, of one shape: the extent, or the scale and the zero point.
Launch select_extent(const Call&);
Launch select_quantize_dynamic(const Call&, bool symmetric);

}  // namespace jq::cuda
