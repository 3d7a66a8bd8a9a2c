// What the CUDA products offer to their handlers. They need compute capability 8.0, and only
// enqueue work on the stream.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/blocks/api.h"

namespace jq::cuda {

// One number for all, or one for each.
template <class T>
struct Shared {
  const T* data;
  int stride;
};

struct Axis {
  int size, outputs, window, stride, dilation, padding;
};

// A convolution with one group, on quad panels, or a depthwise one, on HWIO weights. Its input has
// fewer than 2^31 bytes, and its result fewer than 2^31 rows.
struct Layer {
  const uint8_t *input, *weights;
  void* output;
  Axis height, width;
  int rows, channels, columns, depth;
  bool input_is_signed, weights_are_signed;
  Shared<float> input_scale;  // by image, unless the result is codes
  Shared<int32_t> input_zero_point;
  Shared<float> weight_scale, scale, zero_point;  // by column, as are the next two
  Shared<int32_t> weight_zero_point, bias;
  Type output_type;
  Rounding rounding;
  CodeRange range;
  float low, high;
};

void convolve(const Layer&, cudaStream_t);
void convolve_depthwise(const Layer&, cudaStream_t);

// Of two arrays of bytes with one shape, and the parameters of kernels/binary_parameters.h for all
// of them.
struct Addition {
  const void *a, *b;
  uint8_t* output;
  int64_t size;
  bool is_signed;
  const int32_t* parameters[kMaxParameters];
  Rounding rounding;
  CodeRange range;
};

void add(const Addition&, cudaStream_t);

struct BlockMatrices {
  const uint8_t *panels, *scales;
  const int8_t* zero_points;  // These two may be null.
  const float* bias;
  const int32_t* choices;  // of a matrix, for each batch
  void* output;            // [batch][row][column]
  int count, columns, lines;
  Type scale_type;
};

constexpr int kMaxProducts = 4;

// Float rows, [batch][row][depth], times matrices in blocks.
struct BlockProducts {
  const void* input;
  Type input_type, output_type;
  int batches, rows, depth;
  bool shares_rows;  // between the batches
  Blocks blocks;
  int products;
  BlockMatrices matrices[kMaxProducts];
  // The workspace: codes as [batch][row][padded depth], and for each block of each row its scale
  // and the sum of its codes, as [batch][block][padded row].
  int8_t* codes;
  int32_t* row_blocks;
  int padded_depth, padded_rows;
};

void multiply_blocks(const BlockProducts&, cudaStream_t);

}  // namespace jq::cuda
