// What the CUDA kernels of attention offer to their handlers. They only enqueue work on the stream.
#pragma once

#include <cuda_runtime_api.h>

#include "operators/attention.h"

namespace jq::cuda {

constexpr int kMaxAttentionAxes = 8, kMaxAttentionWidth = 256, kMaxTileWidth = 128;
// A state is the greatest score, the total weight, and then the weighted sum of the values.
constexpr int kStateStart = 2;

// It is an AttentionLayout as plain data. The axes of the rows come before those of the heads.
struct Attention {
  static constexpr int kBuffers = AttentionLayout::kBuffers;

  AttentionForm form;
  uint8_t* data[kBuffers];
  int heads, rows, axes, sizes[kMaxAttentionAxes];
  int64_t strides[kMaxAttentionAxes][kBuffers];
  int stack_sizes[2];  // of the keys and of the values
  int64_t stack_strides[2];
  // With several parts of the keys, each leaves a state for each row here, as [row][part].
  int parts;
  float* states;
};

void attend(const Attention&, cudaStream_t);
// It takes queries, keys and values of one 16-bit type, and no parts.
void attend_in_tiles(const Attention&, cudaStream_t);

}  // namespace jq::cuda
