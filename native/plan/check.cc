#include "plan/general.h"

#include "operators/binary.h"
#include "operators/dequantize.h"
#include "operators/float_rows.h"
#include "operators/look_up.h"
#include "operators/move.h"
#include "operators/pool.h"
#include "operators/quantize.h"
#include "operators/requantize.h"
#include "operators/resize.h"
#include "operators/round_sums.h"
#include "operators/softmax.h"
#include "operators/take_rows.h"
#include "operators/wide_softmax.h"

namespace jq {
namespace {

template <class Plan>
GeneralRun from_first(const Plan& plan) {
  return [plan](Executor& executor, const void* const* in, void* out) {
    plan.run(executor, in[0], out);
  };
}

GeneralRun elementwise(const ElementwisePlan& plan, int second = 0) {
  return [plan, second](Executor& executor, const void* const* in, void* out) {
    plan.run(executor, {{in[0], in[second]}, out});
  };
}

void check_operands(const Step& step) {
  if (step.op >= Op::kMove) return require(!step.operands.empty(), "a step has no operands");
  constexpr size_t kCounts[] = {3, 3, 5,  11, 2, 1, 1, 7, 3,
                                5, 9, 10, 2,  6, 7, 5, 2};  // in the order of Op
  require(step.operands.size() == kCounts[static_cast<int>(step.op)],
          "a step has the wrong number of operands");
  const bool has_two =
      step.op == Op::kBinary || step.op == Op::kProduct || step.op == Op::kWideProduct;
  const size_t second = has_two ? 3 : step.op == Op::kMaskedSoftmax ? 5 : 0;
  for (size_t i = 1; i < step.operands.size(); ++i) {
    require(i == second || !step.operands[i].varies(), "a parameter is no constant");
  }
}

// Gives the channels of all operands together.
int64_t checked_channels(const Step& step) {
  const Shape shape = step.result.shape;
  is_signed_byte(step.result);
  int64_t channels = 0;
  for (const Value& operand : step.operands) {
    require(operand.varies() && operand.type == step.result.type &&
                operand.shape.first(operand.shape.count - 1) == shape.first(shape.count - 1),
            "a slice or a join does not match its operands");
    channels += operand.channels();
  }
  return channels;
}

}  // namespace

ProductPlan prepare_product(const Step& step, const Backend& backend, int64_t threads) {
  const std::vector<Tensor> in(step.operands.begin(), step.operands.end());
  return prepare_product(backend, threads, ProductOperands::of({in.data(), in.size()}), step.result,
                         step.options);
}

GeneralRun prepare_general(const Step& step, const Backend& backend, int64_t threads) {
  const std::vector<Tensor> operands(step.operands.begin(), step.operands.end());
  const Tensors in = {operands.data(), operands.size()};
  const Kernels& kernels = backend.kernels;
  const Spec out = step.result;
  const ProductOptions& options = step.options;
  switch (step.op) {
    case Op::kQuantize:
      return elementwise(prepare_quantize(kernels, in[0], in.after(1), out, options));
    case Op::kDequantize:
      return elementwise(prepare_dequantize(kernels, in[0], in.after(1), out, {}));
    case Op::kRequantize:
      return elementwise(prepare_requantize(kernels, in[0], in.after(1), out, options));
    case Op::kRoundSums:
      return elementwise(prepare_round_sums(kernels, in[0], in.after(1), out, options));
    case Op::kBinary:
      return elementwise(prepare_binary(kernels, step.operation, in, out, options), 3);
    case Op::kLookUp:
    case Op::kWideLookUp:
      return from_first(prepare_look_up(kernels, in[0], in[1], out));
    case Op::kSum:
      return from_first(prepare_sum(kernels, in[0], out));
    case Op::kPool:
      return from_first(prepare_pool(kernels, threads, in[0], out, options.windows));
    case Op::kResize:
      return from_first(
          prepare_resize(kernels, threads, in[0], in[1], in[2], out, options.rounding));
    case Op::kSoftmax:
      return from_first(
          prepare_softmax(kernels, in[0], in[1], in.after(2), out, options, step.logarithm));
    case Op::kWideSoftmax:
      return from_first(
          prepare_wide_softmax(kernels, threads, in[0], in[1], in.after(2), out, options.range));
    case Op::kMaskedSoftmax:
    case Op::kNormalize:
      return
          [plan = prepare_float_rows(kernels, threads, in, out, options.range, step.normalization)](
              Executor& executor, const void* const* from, void* to) {
            plan.run(executor, from, to);
          };
    case Op::kProduct:
    case Op::kWideProduct:
      return [plan = prepare_product(step, backend, threads)](Executor& executor,
                                                              const void* const* from, void* to) {
        plan.run(executor, from[0], from[3], to);
      };
    case Op::kTakeRows:
      return [plan = prepare_take_rows(in[0], in[1], out)](Executor& executor,
                                                           const void* const* from, void* to) {
        plan.run(executor, from[0], from[1], to);
      };
    case Op::kMove:
      return [plan = MovePlan(backend.fused, in, out, step.numbers)](
                 Executor& executor, const void* const* from, void* to) {
        plan.run(executor, from, to);
      };
    default:
      throw std::invalid_argument("a step has no operator");
  }
}

void check(const Graph& graph, const Backend& backend) {
  std::vector<Spec> made;
  const auto check_made = [&](const Value& value) {
    require(value.tensor == static_cast<int64_t>(made.size()), "a tensor is out of order");
    made.push_back(value);
  };
  const auto check_use = [&](const Value& value) {
    require(static_cast<size_t>(value.tensor) < made.size() &&
                made[value.tensor].type == value.type && made[value.tensor].size() == value.size(),
            "a tensor is not what was made");
  };
  for (const Value& input : graph.inputs) check_made(input);
  for (const Step& step : graph.steps) {
    check_operands(step);
    for (const Value& operand : step.operands) {
      if (operand.varies()) check_use(operand);
    }
    check_made(step.result);
    if (step.op == Op::kJoinChannels) {
      require(checked_channels(step) == step.result.channels(), "a join has the wrong channels");
    } else if (step.op == Op::kSliceChannels) {
      require(step.operands.size() == 1 && step.numbers.count == 1 && step.numbers[0] >= 0 &&
                  step.numbers[0] <= checked_channels(step) - step.result.channels(),
              "a slice is out of range");
    } else {
      prepare_general(step, backend, 1);
    }
  }
  for (const Value& output : graph.outputs) check_use(output);
}

}  // namespace jq
