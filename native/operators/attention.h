// Attention. Every operand has the same leading axes, which broadcast, and then one of its own:
//
//   query       width
//   key, value  their widths, or the bytes of a quantized cache
//   choices     2: the indices of the keys and of the values along the stack's axis
//   factors     2: the scale and the cap
//   bounds      2: the first visible key, and the end of those
//   mask, bias  an entry for each key, or a single one that is ignored
//   result      the values' width
//   log total   1; this result may be left out
//
// Only the keys and the values vary along two of the leading axes: that of the keys' positions, and
// that of a stack of caches. The rows of a head lie along the axes on which those two do not vary.
#pragma once

#include <array>
#include <vector>

#include "kernels/attention/api.h"
#include "runtime/dispatch.h"
#include "runtime/executor.h"

namespace jq {

// Where the rows and the heads lie in the buffers, which it checks.
struct AttentionLayout {
  enum Buffer {
    kQuery,
    kKey,
    kValue,
    kChoices,
    kFactors,
    kBounds,
    kMask,
    kBias,
    kResult,
    kLogTotal,
    kBuffers
  };
  using Offsets = std::array<int64_t, kBuffers>;  // in bytes
  struct Axis {
    int64_t size;
    Offsets strides;
  };

  // The numbers are the axes of the positions and of the stack; the bits and the block size of the
  // keys and of the values, or zeros for floats; and whether scores have a cap. The keys and the
  // values may come as vectors, and then their shapes follow.
  AttentionLayout(Tensors operands, Tensors results, Shape numbers, float fill);

  AttentionForm form;
  std::array<uint8_t*, kBuffers> data = {};
  std::vector<Axis> head_axes, row_axes;  // from the innermost on
  Axis key_stack, value_stack;
  int64_t head_count = 1, head_rows = 1;
  int64_t neighbours = 1;  // So many heads have their keys side by side.
};

class AttentionPlan : AttentionLayout {
 public:
  AttentionPlan(const Backend& backend, Tensors operands, Tensors results, Shape numbers,
                float fill)
      : AttentionLayout(operands, results, numbers, fill), kernels_(*backend.kernels.attention) {}

  void run(Executor&) const;

 private:
  static Offsets offsets_of(const std::vector<Axis>&, int64_t index, Offsets start = {});
  template <class T>
  T* locate(Buffer buffer, const Offsets& offsets) const {
    return data[buffer] ? reinterpret_cast<T*>(data[buffer] + offsets[buffer]) : nullptr;
  }
  // Describes some rows of a head, and gives the head.
  Head describe(int64_t head, int64_t first_row, int64_t count, QueryRow*) const;
  void run_few_rows(Executor&) const;
  void run_many_rows(Executor&) const;

  const AttentionKernels& kernels_;
};

}  // namespace jq
