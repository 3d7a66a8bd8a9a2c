#include "runtime/layer.h"

#include "runtime/sizes.h"

namespace jq {
namespace {

constexpr size_t kLayerAxes = 4;

void clamp_to_bytes(bool is_signed, int count, int32_t* codes) {
  const int32_t low = is_signed ? INT8_MIN : 0;
  for (int i = 0; i < count; ++i) codes[i] = std::clamp(codes[i], low, low + UINT8_MAX);
}

// `operand` must broadcast to `shape`, and not vary along the axes from `first` up to `end`.
void require_shared(const ffi::AnyBuffer& operand, Sizes shape, size_t first, size_t end) {
  require_broadcasts(operand, shape);
  for (; first < end; ++first) {
    require(operand.dimensions()[first] == 1, "a parameter varies along an axis that is summed");
  }
}

}  // namespace

Layer::Layer(const Backend& backend, const LayerOperands& operands, const LayerOptions& options)
    : backend(backend),
      operands(operands),
      options(options),
      windows(operands.input, operands.result.dimensions(), options.windows) {
  const Type output = type_of(operands.result);
  finish = backend.kernels.finish(output, options.rounding);
  gives_codes = output < Type::kInt32;
  input_is_signed = is_signed_byte(operands.input);
  weights_are_signed = is_signed_byte(operands.weights);

  const Sizes shape = operands.result.dimensions();
  const Sizes input = operands.input.dimensions(), weights = operands.weights.dimensions();
  const size_t rank = shape.size(), leading = rank - kLayerAxes;
  const int64_t groups = options.groups;
  columns = shape.back();
  require(groups >= 1 && windows.channels % groups == 0 && columns % groups == 0,
          "the groups do not divide the channels");
  group_columns = columns / groups;
  group_channels = windows.channels / groups;
  require(windows.taps() <= kMaxDepth && group_channels <= kMaxDepth / windows.taps(),
          "the depth is too great");
  depth = windows.taps() * group_channels;
  panel_bytes = (round_up(depth, kDepthMultiple) / kQuad + 1) * kLineBytes;
  if (gives_codes && ffi::ByteWidth(operands.result.element_type()) == 1 &&
      depth <= kMaxQuickDepth && operands.scale.element_count() == 1 &&
      operands.zero_point.element_count() == 1) {
    quick_finish = backend.kernels.quick_finish(options.rounding);
  }
  is_depthwise = groups > 1 && group_channels == 1 && !options.packed;

  const int64_t plain[] = {windows.height.window, windows.width.window, group_channels, columns};
  const int64_t packed[] = {groups, divide_up(group_columns, kPanelColumns),
                            panel_bytes / kLineBytes, kLineBytes};
  require(weights.size() == rank && (weights_are_signed || !options.packed) &&
              std::equal(weights.begin() + leading, weights.end(), options.packed ? packed : plain),
          "the weights do not match the input and the result");
  require(input[leading] == shape[leading], "the input and the result differ in their images");
  for (const auto* p : {&operands.input_scale, &operands.input_zero_point}) {
    require_shared(*p, shape, leading + 1, rank);
  }
  for (const auto* p : {&operands.weight_scale, &operands.weight_zero_point}) {
    require_shared(*p, shape, leading, rank - 1);
  }
  for (const auto* p : {&operands.bias, &operands.scale, &operands.zero_point}) {
    require_broadcasts(*p, shape);
  }

  batch_axes_ = 0;
  for (size_t axis = 0; axis < leading; ++axis) {
    for (const int64_t size : {input[axis], weights[axis]}) {
      require(size == 1 || size == shape[axis],
              "an operand does not broadcast to the result's shape");
    }
    if (input[axis] != shape[axis] || weights[axis] != 1 ||
        operands.weight_zero_point.dimensions()[axis] != 1) {
      batch_axes_ = axis + 1;
    }
  }
  for (size_t axis = 0; axis + 1 < rank; ++axis) {
    (axis < batch_axes_ ? batches : batch_rows) *= shape[axis];
    bool varies = gives_codes && operands.input_scale.dimensions()[axis] != 1;
    for (const auto* p :
         {&operands.weight_scale, &operands.bias, &operands.scale, &operands.zero_point}) {
      varies |= p->dimensions()[axis] != 1;
    }
    rows_per_stage = varies ? 1 : rows_per_stage * shape[axis];
  }

  const Sizes rows(shape.begin(), rank - 1);
  const auto view = [](BroadcastView& made, const ffi::AnyBuffer& operand, Type type, Sizes shape) {
    new (&made) BroadcastView(typed(operand, type, "a parameter"), shape);
  };
  view(input_scale, operands.input_scale, Type::kFloat32, rows);
  view(input_zero_point, operands.input_zero_point, Type::kInt32, rows);
  view(weight_scale, operands.weight_scale, Type::kFloat32, shape);
  view(weight_zero_point, operands.weight_zero_point, Type::kInt32, shape);
  view(bias, operands.bias, Type::kInt32, shape);
  view(scale, operands.scale, Type::kFloat32, shape);
  view(zero_point, operands.zero_point, Type::kFloat32, shape);
}

Batch Layer::batch(int64_t index) const {
  const Sizes shape = operands.result.dimensions();
  const auto locate = [&](const ffi::AnyBuffer& operand) {
    return locate_slice(operand, shape, batch_axes_, index);
  };
  return {index * batch_rows, locate(operands.input), locate(operands.weights)};
}

void Layer::input_zero_points(int64_t first_row, int rows, int32_t* to) const {
  input_zero_point.gather(first_row, rows, to);
  clamp_to_bytes(input_is_signed, rows, to);
}

void Layer::weight_zero_points(int64_t row, int64_t first_column, int count, int32_t* to) const {
  weight_zero_point.gather(row * columns + first_column, count, to);
  clamp_to_bytes(weights_are_signed, count, to);
}

}  // namespace jq
