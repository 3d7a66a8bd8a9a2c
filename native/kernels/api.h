// What the kernels offer to the rest of the library. Data only: an inline function here would be
// compiled once per instruction set, and the linker could keep the AVX copy for everyone.
#pragma once

#include <cstdint>

namespace jq {

enum class Type { kInt8, kUint8, kInt16, kUint16, kInt32, kFloat16, kBfloat16, kFloat32 };

// Only products take kFloat64.
enum class Rounding { kHalfEven, kHalfAway, kTowardZero, kDouble, kDoubleUp, kSingle, kFloat64 };

// How a reduction joins two values. Both start from zero.
enum class Combine { kSum, kMax };

enum class Binary {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,
  kSquaredDifference,
  kPrelu,
  // These are as XNNPACK computes them, on bytes.
  kXnnpackAdd,
  kXnnpackSubtract,
  kXnnpackMultiply
};

// Whether AVX-512 can permute bytes. It is set before any kernel is chosen.
extern bool has_vbmi;

struct CodeRange {
  int32_t min, max;
};

// A multiple of the number of elements that any instruction set handles in one loop step.
constexpr int kMaxStep = 32;
constexpr int kMaxInputs = 2;
constexpr int kMaxParameters = 9;
constexpr int kMaxFields = 40;
// How many parameter sets a table holds: few enough to stay in the L1 cache.
constexpr int kTableSize = 512;
// A table that is indexed by a byte has this many entries.
constexpr int kByteValues = 256;

// Parameter sets as columns of 32-bit words. The slack takes the overrun of the last step, and
// keeps columns from sharing cache sets.
template <int kColumns, class Word = int32_t>
struct Table {
  alignas(64) Word column[kColumns][kTableSize + 2 * kMaxStep + 16];
};
using ParameterTable = Table<kMaxParameters>;  // as the caller gave them
using FieldTable = Table<kMaxFields>;          // in the form that the inner loop wants
using TotalTable = Table<2, float>;            // what a reduction has gathered for each set

// A contiguous run of elements. A kernel works in whole steps, so it may read and write up to
// kMaxStep - 1 elements past `size`.
struct Tile {
  const void* input[kMaxInputs];
  void* output;
  int64_t size;
  const FieldTable* fields;
  int64_t period;  // see ElementwiseKernel
  int64_t phase;   // added to an element's index before its parameter set is looked up
  CodeRange range;
  bool general;  // `prepare` asked for the general arithmetic
  TotalTable* totals;
};

struct ElementwiseKernel {
  // Derives fields from `count` parameter sets. True if any needs the slower, general arithmetic.
  bool (*prepare)(const ParameterTable&, int count, CodeRange, FieldTable&);
  // Element i uses parameter set i / period.
  void (*by_row)(const Tile&);
  // Element i uses parameter set i % period. The period is at least kMaxStep, and the table
  // repeats for kMaxStep more sets.
  void (*by_lane)(const Tile&);
};

// Products and windows give their int32 sums in blocks that stay in the L1 cache, in whole panels.
constexpr int kPanelColumns = 16;
constexpr int kBlockRows = 96, kBlockColumns = 64;

struct SumBlock {
  const int32_t* sums;
  int rows, columns;
  void* output;
  int64_t output_stride;  // in elements
  const FieldTable* fields;
  int first_set;              // that of the block's first column
  const float* input_scales;  // of each row; only float results use them
  bool general;
};

// Up to this depth, a product's sums and their offsets stay below 2^29.
constexpr int kMaxQuickDepth = 8192;

struct FinishKernel {
  // The offset is added first, and may wrap. `kLow` and `kHigh` are the activation's real bounds.
  enum { kOffset, kBias, kInputScale, kWeightScale, kScale, kZeroPoint, kLow, kHigh };

  bool (*prepare)(const ParameterTable&, int count, CodeRange, FieldTable&);
  void (*finish)(const SumBlock&);
};

// How each column of a product of 16-bit codes is finished. Doubles hold its sums exactly.
struct WideColumns {
  template <class T>
  using Each = T[kTableSize + kBlockColumns];
  alignas(64) Each<double> offset, weight_zero_point, factor, low, high;
  alignas(64) Each<int32_t> zero_point;
};

// A sum is `256 * high + low + offset - weight_zero_point * row_sum`. Weights of int16 add 256
// times the same of `upper`, which their high bytes gave, and which is laid out as `high` and `low`
// are.
struct WideSumBlock {
  const int32_t *high, *low, *upper;  // `high`, `upper` and `row_sums` may be null.
  const double* row_sums;
  int rows, columns;
  void* output;
  int64_t output_stride;  // in elements
  const WideColumns* fields;
  int first_set;
  const float* input_scales;
};

struct WideFinishKernel {
  // Takes the parameters of a FinishKernel, and fills in the fields from `factor` on.
  void (*prepare)(const ParameterTable&, int count, CodeRange, WideColumns&);
  void (*finish)(const WideSumBlock&);
};

// Neighbouring windows on an image. Window i has the pixels from `pixels[i * step]` on, column by
// column. A kernel reads whole panels of channels.
struct WindowRun {
  const uint8_t* const* pixels;
  int64_t taps, step;
  int count;
  int64_t first_channel;
  int columns;  // at most kBlockColumns
  bool is_signed;
  bool is_wide = false;  // The codes are int16, which only a depthwise kernel takes.
};

// Rows of bytes that share a table of exponentials. Entry 255 - d is for a code d below its row's
// greatest. The other parameters are arrays, with an entry for each row.
struct SoftmaxRows {
  const uint8_t* codes;
  int64_t rows, size;
  bool is_signed;
  const int32_t* table;
  const float *exponent_step, *scale, *zero_point;
  CodeRange range;
  void* output;
};
using SoftmaxKernel = void (*)(const SoftmaxRows&);

// One row of 16-bit codes. `pieces` has a table of exponentials, and then one of reciprocals.
constexpr int kSoftmaxPieces = 512;  // in each
struct WideSoftmaxRow {
  const void* codes;
  int64_t size;
  const int32_t* pieces;
  int32_t multiplier, shift, zero_point;
  CodeRange range;
  void* output;
  int32_t* scratch;  // for each code, and for kMaxStep more
};

// One row of codes, which is taken to codes by way of floats.
struct FloatRow {
  const void* codes;
  int64_t size;
  const float* vectors[2];  // Each has an entry for each code.
  float input_scale;
  int32_t input_zero_point;
  float scale, zero_point;
  CodeRange range;
  void* output;
  void* scratch;  // of four bytes a code, and for kMaxStep more
};

// A row is divided by `sqrt(variance + inner_epsilon) + outer_epsilon`.
struct Normalization {
  bool centres;
  float inner_epsilon, outer_epsilon;
};

// A result's place on an axis: between two of the input's, with the second one's weight.
constexpr int kBlendBits = 11;
struct Blend {
  int32_t first, second, weight;
};

struct ResizeKernel {
  // Blends a line of pixels into `count` pixels of int32.
  void (*along_width)(const uint8_t* line, const Blend*, int64_t count, int64_t channels,
                      int32_t* to);
  // Blends two such lines, which it may read kMaxStep past, and rounds.
  void (*along_height)(const int32_t* first, const int32_t* second, int32_t weight, int64_t size,
                       uint8_t* to);
};

// A table of an LSTM's activation has an entry for each int16, from the lowest on.
constexpr int64_t kLstmTableSize = 1 << 16;

// One time step of one example, after its products. Its sums lie as [gate][unit].
struct LstmStep {
  int gates;  // With three, the input gate is one minus the forget gate.
  int64_t units;
  const int32_t *from_input, *from_state;
  const int32_t*
      factors;  // the multipliers and the shifts of the first sums, and then of the second
  const int16_t* tables;  // the sigmoid, the tanh of a gate, and the tanh of the cell state
  int cell_point;         // So many bits of the cell state follow the point.
  bool rounds_twice;      // as Micro does after a product of two 16-bit numbers
  CodeRange cell_range, range;
  int32_t multiplier, shift, zero_point;  // of the output
  int32_t* cell;                          // It is updated in place.
  uint8_t* output;
};

struct AttentionKernels;

// One instruction set's kernels. Each selector returns null for a combination that it lacks.
struct Kernels {
  const ElementwiseKernel* (*quantize)(Type input, Type output, Rounding);
  const ElementwiseKernel* (*dequantize)(Type input, Type output);
  const ElementwiseKernel* (*requantize)(Type input, Type output, Rounding);
  const ElementwiseKernel* (*output_stage)(Type output, Rounding);
  const ElementwiseKernel* (*fake_quantize)(Type, Rounding);
  // From x and a cotangent to the cotangent of x. It sums those of the scale and the zero point.
  const ElementwiseKernel* (*fake_quantize_gradient)(Type, Rounding);
  // Has no output. It takes the maxima of the finite x and -x.
  const ElementwiseKernel* (*extent)(Type);
  // Replaces those two maxima by the scale and the zero point that span them.
  void (*params_for_extent)(float* above, float* below, int64_t count, CodeRange, bool symmetric);
  // output[i] = entries[input[i]], for 256 entries.
  void (*look_up)(const uint8_t* entries, const uint8_t* input, uint8_t* output, int64_t size);
  void (*wide_look_up)(const uint16_t* entries, const uint16_t* input, uint16_t* output,
                       int64_t size);
  const FinishKernel* (*finish)(Type output, Rounding);
  const WideFinishKernel* (*wide_finish)(Type output, Rounding);
  // For codes of a byte with one scale and zero point, from a depth of at most kMaxQuickDepth. If
  // its `prepare` returns true, `finish` must serve instead.
  const FinishKernel* (*quick_finish)(Rounding);
  // Both inputs have one type. See kernels/binary_parameters.h for the parameters.
  const ElementwiseKernel* (*binary)(Binary, Type input, Type output, Rounding);
  // Gives each window's sum as int32, or its greatest code. The stride is in elements.
  void (*pool)(const WindowRun&, Combine, void* output, int64_t stride);
  // Sums some columns of a matrix of `width`: all of them, or at least kPanelColumns.
  void (*sum_columns)(const uint8_t* codes, bool is_signed, int64_t rows, int64_t width,
                      int64_t columns, int32_t* sums);
  // Takes int32 sums to codes. See operators/registry.cc for the parameters.
  const ElementwiseKernel* (*round_sums)(Type output, Rounding);
  SoftmaxKernel (*softmax)(Type output, Rounding, bool logarithm);
  void (*wide_softmax)(const WideSoftmaxRow&, Type input, Type output);
  // The vectors are gains and offsets.
  void (*normalize)(const FloatRow&, Type input, Type output, Normalization);
  // The first vector is added to the logits.
  void (*masked_softmax)(const FloatRow&, Type input, Type output);
  const ResizeKernel* (*resize)(Type, Rounding);
  void (*lstm_gates)(const LstmStep&);
  const AttentionKernels* attention;
};

}  // namespace jq
