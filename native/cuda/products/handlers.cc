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

BlockMatrices as_matrices(Tensor panels, Tensor scales, Tensor zero_points) {
  const size_t lines = panels.shape.count - 2;
  narrowed(panels.shape[lines] * kLineBytes * kPanelColumns);
  return {static_cast<const uint8_t*>(panels.data),
          static_cast<const uint8_t*>(scales.data),
          static_cast<const int8_t*>(
              zero_points.size() > 1 && scales.type != Type::kUint16 ? zero_points.data : nullptr),
          narrowed(panels.shape[lines]),
          narrowed(scales.shape[lines]),
          scales.type};
}

// The kernels find an octet's block by a product with a reciprocal, which is exact so far.
const Blocks& checked_depth(const Blocks& blocks) {
  require(
      blocks.count == 1 || (blocks.count * blocks.octets + 64) * blocks.octets < int64_t{1} << 31,
      "the matrices are too deep for the CUDA kernel");
  return blocks;
}

// It has the operands of jaxquant_block_product_v3, with three batch axes: the parts of the depth,
// the batches and the rows. It ignores the biases. Its numbers start with the shape of a thread
// block.
void weight_product(cudaStream_t stream, const Call& call) {
  constexpr int64_t kMaxGridSize = 65535;
  const Shape numbers = call.options.numbers;
  require(
      call.results.count <= kMaxProducts && numbers.count > 2 && numbers[0] > 0 && numbers[1] > 0,
      "the number of buffers is wrong, or a thread block has no shape");
  require_elements(call.result());
  const auto plan = prepare_block_product(call.backend, 1, call.operands, call.results,
                                          as_coding(call.options.bits, numbers.after(2)), false);
  const Shape shape = call.result().shape, input = plan.input.shape;
  require(shape.count == 7 && std::max(shape[0], shape[1]) <= kMaxGridSize && input[0] == 1 &&
              input[2] == shape[2] && plan.input.type == Type::kBfloat16 &&
              plan.depth % kOctet == 0,
          "the CUDA kernel does not take these rows");
  WeightProducts products = {plan.input.data,
                             call.result().type,
                             narrowed(shape[0]),
                             narrowed(shape[1]),
                             narrowed(shape[2]),
                             narrowed(plan.depth),
                             input[1] == 1,
                             narrowed(numbers[0]),
                             narrowed(numbers[1]),
                             checked_depth(plan.blocks),
                             0,
                             {}};
  for (const BlockWeights& weights : plan.weights) {
    for (const Tensor& shared : {weights.panels, weights.scales, weights.zero_points})
      require(shared.shape[0] * shared.shape[1] * shared.shape[2] == 1,
              "only a choice may vary between batches");
    require(weights.choice.shape[1] == shape[1] && weights.choice.size() == shape[1],
            "each batch needs a choice");
    require(weights.result.type == products.output_type, "the results must have one dtype");
    narrowed(weights.result.size() / kPanelColumns);
    products.each[products.products++] = {
        as_matrices(weights.panels, weights.scales, weights.zero_points),
        static_cast<const int32_t*>(weights.choice.data), weights.result.data,
        narrowed(weights.panels.shape[3]), narrowed(weights.columns)};
  }
  multiply_weights(products, stream);
  check_launches();
}

// Its operands are the panels, scales and zero points of one matrix. Any further ones only keep XLA
// from decoding long before the result is needed.
void decode_weights(cudaStream_t stream, const Call& call) {
  const Tensors in = call.operands;
  require(in.count >= 3 &&
              std::all_of(in.begin(), in.begin() + 3, [](Spec s) { return s.shape.count == 4; }),
          "the panels, the scales and the zero points must have four axes");
  const Blocks blocks =
      find_blocks(in[0], in[1], as_coding(call.options.bits, call.options.numbers), 0);
  const int64_t panels = in[0].shape[1], depth = blocks.count * blocks.octets * kOctet;
  check_panels(in[0], in[1], in[2], blocks, panels);
  require(panels > 0 && call.result().type == Type::kBfloat16 &&
              call.result().size() == panels * kPanelColumns * depth,
          "the result does not fit the panels");
  narrowed(panels * divide_up(depth, kBlockMultiple));
  decode_panels(as_matrices(in[0], in[1], in[2]), checked_depth(blocks), narrowed(panels),
                call.result().data, stream);
  check_launches();
}

JQ_CUDA_TARGET(binary, binary);
JQ_CUDA_TARGET(product, product);
JQ_CUDA_ONLY_TARGET(weight_product, kBits | kNumbers);
JQ_CUDA_ONLY_TARGET(decode_weights, kBits | kNumbers);

}  // namespace
}  // namespace jq::cuda
