#include "operators/product.h"

#include "operators/product/dense.h"
#include "operators/product/depthwise.h"
#include "operators/product/few_rows.h"
#include "operators/product/fused_dense.h"
#include "operators/product/wide_finisher.h"

namespace jq {
namespace {

// This bounds a thread's scratch memory. No deeper product of 8-bit types fits in an int32.
constexpr int64_t kMaxDepth = 1 << 17;
// The sums of a 16-bit code's bytes must fit there too, and so must a depthwise sum of whole codes.
constexpr int64_t kMaxWideDepth = 1 << 16, kMaxWideTaps = 256;
constexpr size_t kImageAxes = 4;

// Checks the shapes of the weights and the groups, and derives the sizes of the product.
void measure(ProductPlan& plan, Shape weights, Shape shape) {
  const Windows& windows = plan.windows;
  plan.columns = shape.back();
  require(
      plan.groups >= 1 && windows.channels % plan.groups == 0 && plan.columns % plan.groups == 0,
      "the groups do not divide the channels");
  plan.group_columns = plan.columns / plan.groups;
  plan.group_channels = windows.channels / plan.groups;
  require(windows.taps() <= kMaxDepth && plan.group_channels <= kMaxDepth / windows.taps(),
          "the depth is too great");
  plan.depth = windows.taps() * plan.group_channels;
  const int64_t lines = round_up(plan.depth, kDepthMultiple) / kQuad + 1;
  plan.panel_bytes = lines * kLineBytes;
  const bool is_hwio = plan.format == WeightFormat::kHwio;
  plan.is_depthwise = plan.groups > 1 && plan.group_channels == 1 && is_hwio;
  if (plan.input_size > 1) {
    require(plan.depth <= kMaxWideDepth, "the depth is too great");
    plan.is_depthwise &=
        plan.group_columns == 1 && plan.depth <= kMaxWideTaps && plan.weight_size == 1;
    plan.windows.channels *= plan.input_size;
  }

  const int64_t hwio[] = {windows.height.window, windows.width.window, plan.group_channels,
                          plan.columns};
  const int64_t panels[] = {plan.groups, divide_up(plan.group_columns, kPanelColumns), lines,
                            kLineBytes};
  require(weights.count == shape.count && (plan.weights_are_signed || is_hwio) &&
              std::equal(weights.end() - kImageAxes, weights.end(), is_hwio ? hwio : panels),
          "the weights do not match the input and the result");
}

// Checks how the operands broadcast, and finds the rows that share weights or parameters.
void lay_out(ProductPlan& plan, const ProductOperands& given, Shape shape) {
  const size_t rank = shape.count, leading = rank - kImageAxes;
  const Shape input = given.input.shape, weights = given.weights.shape,
              rows = shape.first(rank - 1);
  require(input[leading] == shape[leading], "the input and the result differ in their images");
  for (const Shape operand : {input, weights})
    require_broadcasts(operand.first(leading), shape.first(leading));
  // The operand must not vary along the axes from `first` up to `end`.
  const auto view = [&](Parameter& made, Tensor operand, Shape over, size_t first = 0,
                        size_t end = 0) {
    require_broadcasts(operand.shape, shape);
    for (; first < end; ++first) {
      require(operand.shape[first] == 1, "a parameter varies along an axis that is summed");
    }
    new (&made) Parameter(operand, over);  // An assignment would copy a kilobyte.
  };
  view(plan.input_scale, given.input_scale, rows, leading + 1, rank);
  view(plan.input_zero_point, given.input_zero_point, rows, leading + 1, rank);
  view(plan.weight_scale, given.weight_scale, shape, leading, rank - 1);
  view(plan.weight_zero_point, given.weight_zero_point, shape, leading, rank - 1);
  view(plan.bias, given.bias, shape);
  if (plan.input_size > 1) view(plan.bias_high, given.bias_high, shape);
  view(plan.scale, given.scale, shape);
  view(plan.zero_point, given.zero_point, shape);

  size_t batch_axes = 0;
  for (size_t axis = 0; axis < leading; ++axis) {
    const bool is_shared = weights[axis] == 1 && given.weight_zero_point.shape[axis] == 1;
    if (input[axis] != shape[axis] || !is_shared) batch_axes = axis + 1;
  }
  new (&plan.images) Broadcast(given.input, shape.first(batch_axes));
  new (&plan.weights) Broadcast(given.weights, shape.first(batch_axes));
  for (size_t axis = 0; axis + 1 < rank; ++axis) {
    (axis < batch_axes ? plan.batches : plan.batch_rows) *= shape[axis];
    bool varies = plan.gives_codes && given.input_scale.shape[axis] != 1;
    for (const auto* p :
         {&given.weight_scale, &given.bias, &given.scale, &given.zero_point, &given.bias_high}) {
      varies |= p->shape[axis] != 1;
    }
    plan.rows_per_stage = varies ? 1 : plan.rows_per_stage * shape[axis];
  }
}

// The fused kernels take one matrix of int8, and one scale on each side of it.
bool suits_fused_kernels(const ProductPlan& plan, const ProductOperands& given) {
  const auto is_per_column = [](Spec parameter) {
    return parameter.size() == parameter.shape.back();
  };
  const bool has_rescaler =
      plan.rounding == Rounding::kHalfEven || plan.rounding >= Rounding::kDouble;
  return has_rescaler && plan.item_size == 1 && plan.weights_are_signed && plan.batches == 1 &&
         plan.depth > 0 && (plan.groups == 1 || plan.is_depthwise) &&
         is_per_column(given.weight_scale) && is_per_column(given.bias) &&
         given.input_scale.size() == 1 && plan.folds_zero_point && given.scale.size() == 1 &&
         given.zero_point.size() == 1;
}

}  // namespace

ProductPlan prepare_product(const Backend& backend, int64_t threads, const ProductOperands& given,
                            Spec result, const ProductOptions& options) {
  ProductPlan plan;
  plan.windows = Windows(given.input, result, options.windows);
  plan.groups = options.groups, plan.format = options.format;
  plan.range = checked(options.range, result.type), plan.low = options.low,
  plan.high = options.high, plan.rounding = options.rounding;
  plan.result_is_signed = result.type == Type::kInt8;
  plan.gives_codes = result.type < kInt, plan.item_size = result.item_size();
  plan.input_size = given.input.type == Type::kInt16 ? 2 : 1;
  plan.input_is_signed = plan.input_size > 1 || is_signed_byte(given.input);
  const bool has_wide_weights = plan.input_size > 1 && given.weights.type == Type::kInt16;
  require(!has_wide_weights || plan.format == WeightFormat::kHwio, "panels must be of bytes");
  plan.weight_size = has_wide_weights ? 2 : 1;
  plan.weights_are_signed = has_wide_weights || is_signed_byte(given.weights);
  plan.folds_zero_point = given.input_zero_point.size() == 1;
  measure(plan, given.weights.shape, result.shape);
  lay_out(plan, given, result.shape);

  plan.kernels = &backend.product_for(plan.batch_rows * plan.input_size, plan.depth);
  if (plan.input_size > 1) {
    plan.has_whole_codes = plan.is_depthwise || plan.kernels->multiply_whole_rows;
    plan.wide_finish = required(backend.kernels.wide_finish(result.type, options.rounding));
    (plan.is_depthwise ? DepthwiseWorker<WideFinisher>::divide_work
                       : DenseWorker<WideFinisher>::divide_work)(plan, threads);
    return plan;
  }
  plan.finish = required(backend.kernels.finish(result.type, options.rounding));
  if (plan.item_size == 1 && plan.depth <= kMaxQuickDepth && given.scale.size() == 1 &&
      given.zero_point.size() == 1) {
    plan.quick_finish = backend.kernels.quick_finish(options.rounding);
  }
  if (suits_fused_kernels(plan, given)) {
    plan.fused = &backend.fused;
    FusedDenseWorker::divide_work(plan, threads);
  }
  plan.has_few_rows = FewRowsWorker::serves(plan);
  (plan.is_depthwise   ? DepthwiseWorker<Finisher>::divide_work
   : plan.has_few_rows ? FewRowsWorker::divide_work
                       : DenseWorker<Finisher>::divide_work)(plan, threads);
  return plan;
}

void ProductPlan::run(Executor& executor, const void* input, const void* factors,
                      void* result) const {
  if (fused_work.job.count > 0 && FusedDenseWorker::run(*this, executor, input, factors, result))
    return;
  job.run(executor, [&](Claims& claims, uint8_t* scratch) {
    const auto work = [&](auto&& worker) {
      claims.for_each([&](int64_t index) { worker.compute(grid[index]); });
    };
    if (wide_finish) {
      return is_depthwise
                 ? work(DepthwiseWorker<WideFinisher>(*this, input, factors, result, scratch))
                 : work(DenseWorker<WideFinisher>(*this, input, factors, result, scratch));
    }
    is_depthwise   ? work(DepthwiseWorker<Finisher>(*this, input, factors, result, scratch))
    : has_few_rows ? work(FewRowsWorker(*this, input, factors, result, scratch))
                   : work(DenseWorker<Finisher>(*this, input, factors, result, scratch));
  });
}

}  // namespace jq
