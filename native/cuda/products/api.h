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
// These two are faster, and return false for a layer that they do not take.
bool convolve_pointwise(const Layer&, cudaStream_t);
bool convolve_depthwise_3x3(const Layer&, cudaStream_t);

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

// A stack of matrices in block panels or coded panels.
struct BlockMatrices {
  const uint8_t *panels, *scales;
  const int8_t* zero_points;  // It may be null.
  int lines, scale_lines;     // of each panel
  Type scale_type;
};

// Writes the weights of so many panels as bfloat16, in the order [column][depth].
void decode_panels(const BlockMatrices&, const Blocks&, int panels, void* output, cudaStream_t);

struct WeightProduct {
  BlockMatrices matrices;
  const int32_t* choices;  // of a matrix, for each batch
  void* output;            // [part][batch][row][column]
  int count, columns;
};

constexpr int kMaxProducts = 4;

// Rows of bfloat16, [batch][row][depth], times matrices in blocks. The depth is cut into parts,
// each of which has a result of its own.
struct WeightProducts {
  const void* input;
  Type output_type;
  int parts, batches, rows, depth;  // The last is a multiple of an octet.
  bool shares_rows;                 // between the batches
  // A thread block has so many warps side by side, in each of so many slices of its part.
  int warps_across, slices;
  Blocks blocks;
  int products;
  WeightProduct each[kMaxProducts];
};

void multiply_weights(const WeightProducts&, cudaStream_t);

}  // namespace jq::cuda
