// The handler of the CUDA kernel of attention, which is for few rows to a head.
#include "cuda/attention/api.h"
#include "cuda/binding.h"

namespace jq::cuda {
namespace {

// It has the operands and the results of jaxquant_attention_v1, and last a workspace of states.
void few_rows_attention(cudaStream_t stream, const Call& call) {
  require(call.results.count > 1, "the number of buffers is wrong");
  const Tensor states = call.results[call.results.count - 1];
  const AttentionLayout layout(call.operands, call.results.first(call.results.count - 1),
                               call.options.numbers, call.options.fill);
  const AttentionForm& form = layout.form;
  for (const VectorFormat& format : {form.key, form.value}) {
    require(format.type == form.key.type && format.width <= kMaxAttentionWidth &&
                (format.bits || format.width % 8 == 0),
            "the CUDA kernel does not take these keys and values");
  }
  const int64_t rows = layout.head_count * layout.head_rows;
  require(layout.row_axes.size() + layout.head_axes.size() <= kMaxAttentionAxes && rows < 1 << 30 &&
              form.length < 1 << 30,
          "the CUDA kernel does not take so many axes, rows or keys");
  require(states.type == kFloat && states.shape.count == 3 && states.shape[0] == rows &&
              states.shape[1] > 0 && states.shape[1] <= 1024 &&
              states.shape[2] == kStateStart + form.value.padded,
          "the workspace has the wrong size");
  Attention attention = {};
  attention.form = form, attention.heads = layout.head_count, attention.rows = layout.head_rows;
  std::copy(layout.data.begin(), layout.data.end(), attention.data);
  for (const auto* axes : {&layout.row_axes, &layout.head_axes}) {
    for (const AttentionLayout::Axis& axis : *axes) {
      std::copy(axis.strides.begin(), axis.strides.end(), attention.strides[attention.axes]);
      attention.sizes[attention.axes++] = axis.size;
    }
  }
  for (int i = 0; i < 2; ++i) {
    const AttentionLayout::Axis& stack = i ? layout.value_stack : layout.key_stack;
    attention.stack_sizes[i] = stack.size, attention.stack_strides[i] = stack.strides[0];
  }
  attention.parts = states.shape[1], attention.states = static_cast<float*>(states.data);
  attend(attention, stream);
  check_launches();
}

JQ_CUDA_ONLY_TARGET(few_rows_attention, kNumbers | kFill);

}  // namespace
}  // namespace jq::cuda
