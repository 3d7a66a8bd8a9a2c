// The handlers of the CUDA kernels of attention. They have the operands and the results of
// jaxquant_attention_v1.
#include "cuda/attention/api.h"
#include "cuda/binding.h"

namespace jq::cuda {
namespace {

Attention describe(const Call& call, Tensors results, int64_t max_width) {
  const AttentionLayout layout(call.operands, results, call.options.numbers, call.options.fill);
  const AttentionForm& form = layout.form;
  for (const VectorFormat& format : {form.key, form.value}) {
    require(format.type == form.key.type && format.width <= max_width &&
                (format.bits || format.width % 8 == 0),
            "the CUDA kernel does not take these keys and values");
  }
  require(layout.row_axes.size() + layout.head_axes.size() <= kMaxAttentionAxes &&
              layout.head_count * layout.head_rows < 1 << 30 && form.length < 1 << 30,
          "the CUDA kernel does not take so many axes, rows or keys");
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
  return attention;
}

// Its last result is a workspace of states.
void few_rows_attention(cudaStream_t stream, const Call& call) {
  require(call.results.count > 1, "the number of buffers is wrong");
  const Tensor states = call.results[call.results.count - 1];
  Attention attention =
      describe(call, call.results.first(call.results.count - 1), kMaxAttentionWidth);
  require(states.type == kFloat && states.shape.count == 3 &&
              states.shape[0] == attention.heads * attention.rows && states.shape[1] > 0 &&
              states.shape[1] <= 1024 &&
              states.shape[2] == kStateStart + attention.form.value.padded,
          "the workspace has the wrong size");
  attention.parts = states.shape[1], attention.states = static_cast<float*>(states.data);
  attend(attention, stream);
  check_launches();
}

void tiled_attention(cudaStream_t stream, const Call& call) {
  require(call.results.count > 0, "the number of buffers is wrong");
  const Attention attention = describe(call, call.results, kMaxTileWidth);
  const Type type = attention.form.key.type;
  require(attention.form.query.type == type && (type == Type::kBfloat16 || type == Type::kFloat16),
          "the queries and the keys must have one 16-bit type");
  attend_in_tiles(attention, stream);
  check_launches();
}

JQ_CUDA_ONLY_TARGET(few_rows_attention, kNumbers | kFill);
JQ_CUDA_ONLY_TARGET(tiled_attention, kNumbers | kFill);

}  // namespace
}  // namespace jq::cuda
