// The handlers of the CUDA products. The CPU's operators check the operands. These kernels take
// fewer layouts, to which jaxquant/ops/_products/cuda.py brings them.
#include "cuda/binding.h"
#include "cuda/products/api.h"
#include "operators/block_product.h"

namespace jq::cuda {
namespace {

// The kernels count in 32 bits.
int narrowed(int64_t size) {
  require(size < 1 << 30, "an operand is too large for the CUDA kernel");
  return size;
}

template <class T>
Shared<T> along(size_t axis, Tensor parameter) {
  require(parameter.size() == parameter.shape[axis], "a parameter varies along the wrong axis");
  return {static_cast<const T*>(parameter.data), parameter.size() > 1};
}

Axis as_axis(WindowAxis axis) {
  return {narrowed(axis.size),   narrowed(axis.outputs),  narrowed(axis.window),
          narrowed(axis.stride), narrowed(axis.dilation), narrowed(axis.padding)};
}

void product(cudaStream_t stream, const Call& call) {
  const Tensor result = call.result();
  const ProductPlan plan = prepare_layer(call);
  const bool is_dense = plan.groups == 1 && plan.format == WeightFormat::kQuadPanels;
  require(result.shape.count == 4 && (is_dense || plan.is_depthwise) &&
              narrowed(call["input"].size()) > 0 &&
              (!plan.gives_codes || call["input_scale"].size() == 1),
          "the CUDA kernels do not take such a layer");
  narrowed(result.size() / kPanelColumns), narrowed(plan.panel_bytes * kPanelColumns);
  const Layer layer = {static_cast<const uint8_t*>(call["input"].data),
                       static_cast<const uint8_t*>(call["weights"].data),
                       result.data,
                       as_axis(plan.windows.height),
                       as_axis(plan.windows.width),
                       narrowed(result.size() / plan.columns),
                       narrowed(plan.windows.channels),
                       narrowed(plan.columns),
                       narrowed(plan.depth),
                       plan.input_is_signed,
                       plan.weights_are_signed,
                       along<float>(0, call["input_scale"]),
                       along<int32_t>(0, call["input_zero_point"]),
                       along<float>(3, call["weight_scale"]),
                       along<float>(3, call["scale"]),
                       along<float>(3, call["zero_point"]),
                       along<int32_t>(3, call["weight_zero_point"]),
                       along<int32_t>(3, call["bias"]),
                       result.type,
                       call.options.rounding,
                       plan.range,
                       plan.low,
                       plan.high};
  if (!is_dense) narrowed(call["weights"].size());
  (is_dense ? convolve : convolve_depthwise)(layer, stream);
  check_launches();
}

void binary(cudaStream_t stream, const Call& call) {
  const Tensor a = call["a"], b = call["b"], result = call.result();
  require(call.options.operation == Binary::kAdd && result.item_size() == 1 &&
              a.shape == result.shape && b.shape == result.shape && result.size() > 0,
          "the CUDA kernel only adds bytes of one type and shape");
  Addition addition = {a.data,
                       b.data,
                       static_cast<uint8_t*>(result.data),
                       result.size(),
                       is_signed_byte(a),
                       {},
                       call.options.rounding,
                       checked(call.options.range, result.type)};
  const int32_t** next = addition.parameters;
  for (const Tensor& parameter : binary_parameters(call)) {
    require(parameter.size() == 1, "the CUDA kernel takes parameters per tensor");
    *next++ = static_cast<const int32_t*>(parameter.data);
  }
  add(addition, stream);
  check_launches();
}

BlockMatrices as_matrices(const BlockWeights& weights, int64_t batches) {
  for (const Tensor& shared : {weights.panels, weights.scales, weights.zero_points, weights.bias})
    require(shared.shape[0] == 1 && shared.shape[1] == 1, "only a choice may vary between batches");
  require(weights.choice.shape[0] == batches && weights.choice.shape[1] == 1,
          "each batch needs a choice");
  const bool has_bias = weights.bias.size() == weights.columns;
  const bool has_zero_points =
      weights.zero_points.size() > 1 && weights.scales.type != Type::kUint16;
  return {
      static_cast<const uint8_t*>(weights.panels.data),
      static_cast<const uint8_t*>(weights.scales.data),
      static_cast<const int8_t*>(has_zero_points ? weights.zero_points.data : nullptr),
      static_cast<const float*>(has_bias ? weights.bias.data : nullptr),
      static_cast<const int32_t*>(weights.choice.data),
      weights.result.data,
      narrowed(weights.panels.shape[2]),
      narrowed(weights.columns),
      narrowed(weights.panels.shape[4] * kLineBytes * kPanelColumns) / (kLineBytes * kPanelColumns),
      weights.scales.type};
}

// It has the operands of jaxquant_block_product_v1, with two batch axes: batches and rows. The last
// two results are its workspace.
void batched_block_product(cudaStream_t stream, const Call& call) {
  constexpr int64_t kMaxBatches = 65535;
  require(call.results.count > 2 && call.results.count <= 2 + kMaxProducts,
          "the number of buffers is wrong");
  const Tensors results = call.results.first(call.results.count - 2),
                workspace = call.results.after(results.count);
  require_elements(results[0]);
  const auto plan =
      prepare_block_product(call.backend, 1, call.operands, results, call.options.bits, false);
  const Shape shape = results[0].shape, input = plan.input.shape;
  require(shape.count == 6 && shape[0] <= kMaxBatches && input[1] == shape[1],
          "the CUDA kernel does not take these batch axes");
  BlockProducts products = {};
  products.input = plan.input.data, products.input_type = plan.input.type;
  products.output_type = results[0].type, products.blocks = plan.blocks;
  products.batches = shape[0], products.shares_rows = input[0] == 1;
  products.rows = narrowed(shape[1]), products.depth = narrowed(plan.depth);
  for (const BlockWeights& weights : plan.weights) {
    require(weights.result.type == products.output_type, "the results must have one dtype");
    narrowed(weights.result.size() / kPanelColumns);
    products.matrices[products.products++] = as_matrices(weights, shape[0]);
  }
  products.padded_depth =
      narrowed(round_up(plan.blocks.count * plan.blocks.octets * kOctet, kBlockMultiple));
  products.padded_rows = round_up(products.rows, 2);  // Parameters are copied two rows at a time.
  const int64_t row_blocks = narrowed(input[0] * plan.blocks.count * products.padded_rows);
  require(workspace[0].bytes() == input[0] * products.rows * products.padded_depth &&
              workspace[1].bytes() == row_blocks * 2 * int64_t{sizeof(int32_t)},
          "the workspace has the wrong size");
  products.codes = static_cast<int8_t*>(workspace[0].data);
  products.row_blocks = static_cast<int32_t*>(workspace[1].data);
  multiply_blocks(products, stream);
  check_launches();
}

JQ_CUDA_TARGET(binary, binary);
JQ_CUDA_TARGET(product, product);
JQ_CUDA_TARGET_AS("jaxquant_batched_block_product_v1", block_product, batched_block_product);

}  // namespace
}  // namespace jq::cuda
