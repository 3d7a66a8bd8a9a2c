// The CUDA handlers of the primitives. The products and attention have theirs in their folders.
#include "cuda/api.h"
#include "cuda/binding.h"

namespace jq::cuda {
namespace {

// The input is the first of the operands.
Layout make_layout(Tensors operands, Tensor result, CodeRange range) {
  const Shape shape = result.shape;
  Layout layout = {};
  layout.input = operands[0].data;
  layout.output = result.data;
  layout.range = checked(range, result.type);
  layout.size = result.size();
  int64_t strides[kMaxOperands];
  for (size_t i = 0; i < operands.count; ++i) {
    require_broadcasts(operands[i].shape, shape);
    strides[i] = 1;
    if (i > 0) layout.parameters[i - 1] = static_cast<int32_t*>(operands[i].data);
  }
  unsigned stored_before = ~0u;
  for (size_t axis = shape.count; axis-- > 0;) {
    if (shape[axis] == 1) continue;
    unsigned stored = 0;
    for (size_t i = 0; i < operands.count; ++i) stored |= (operands[i].shape[axis] != 1) << i;
    if (stored != stored_before) {
      require(layout.rank < kMaxRank, "the operands broadcast along too many axes");
      for (size_t i = 0; i < operands.count; ++i)
        layout.strides[i][layout.rank] = stored >> i & 1 ? strides[i] : 0;
      layout.sizes[layout.rank++] = 1;
    }
    for (size_t i = 0; i < operands.count; ++i) strides[i] *= operands[i].shape[axis];
    layout.sizes[layout.rank - 1] *= shape[axis];
    stored_before = stored;
  }
  return layout;
}

template <class Select>
void run(cudaStream_t stream, Select select, Tensors operands, Tensor result, CodeOptions options) {
  const Call call = {stream, make_layout(operands, result, options.range), operands[0].type,
                     result.type, options.rounding};
  const Launch launch = required(select(call));
  if (call.layout.size > 0) launch(call);
  check_launches();
}

// Serves the operators whose operands are one input and then its parameters.
template <Launch (*kSelect)(const Call&)>
void unary(cudaStream_t stream, const jq::Call& call) {
  run(stream, kSelect, call.operands, call.result(), call.options);
}

// The two last results take the place of parameters.
template <class Select>
void measure(cudaStream_t stream, Select select, Tensor x, Tensors found, Tensor result,
             CodeOptions options) {
  require(x.size() > 0, "x is empty");
  require(found[0].shape == found[1].shape && result.shape == x.shape,
          "the results' shapes do not match");
  const Tensor operands[] = {x, found[0], found[1]};
  run(stream, select, {operands, std::size(operands)}, result, options);
}

void extent(cudaStream_t stream, const jq::Call& call) {
  for (const Tensor& result : call.results) require_type(result, kFloat, "a result");
  measure(stream, select_extent, call.input(), call.results, call.input(), {});
}

void quantize_dynamic(cudaStream_t stream, const jq::Call& call) {
  const auto select = [&](const Call& made) {
    return select_quantize_dynamic(made, call.options.symmetric);
  };
  const Tensors chosen = call.results.after(1);
  require_type(chosen[0], kFloat, "scale"), require_type(chosen[1], kInt, "zero_point");
  measure(stream, select, call.input(), chosen, call.result(), call.options);
}

JQ_CUDA_TARGET(quantize, unary<select_quantize>);
JQ_CUDA_TARGET(fake_quantize, unary<select_fake_quantize>);
JQ_CUDA_TARGET(dequantize, unary<select_dequantize>);
JQ_CUDA_TARGET(requantize, unary<select_requantize>);
JQ_CUDA_TARGET(output_stage, unary<select_output_stage>);
JQ_CUDA_TARGET(extent, extent);
JQ_CUDA_TARGET(quantize_dynamic, quantize_dynamic);

}  // namespace
}  // namespace jq::cuda
