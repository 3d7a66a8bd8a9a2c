#include "operators/registry.h"

#include "operators/attention.h"
#include "operators/block_product.h"
#include "operators/float_rows.h"
#include "operators/look_up.h"
#include "operators/lstm.h"
#include "operators/move.h"
#include "operators/pool.h"
#include "operators/quantize_dynamic.h"
#include "operators/resize.h"
#include "operators/softmax.h"
#include "operators/sum.h"
#include "operators/take_rows.h"
#include "operators/weight_scale.h"
#include "operators/wide_softmax.h"
#include "operators/write_windows.h"

namespace jq {
namespace {

using Inputs = const void* const*;
using Outputs = void* const*;

// `prepare` makes a plan of a Call, and `run` takes that plan, an Executor, Inputs and Outputs.
template <class Prepare, class RunPlan>
Operator describe(std::string_view name, unsigned uses, std::vector<Operand> operands,
                  size_t results, unsigned attributes, Prepare prepare, RunPlan run) {
  const auto to_keep = [=](const Call& call) -> Run {
    return [run, plan = prepare(call)](auto&&... given) { run(plan, given...); };
  };
  const auto once = [=](const Call& call, Executor& executor) {
    void *in[kMaxBuffers], *out[kMaxBuffers];
    const auto address = [](const Tensor& buffer) { return buffer.data; };
    std::transform(call.operands.begin(), call.operands.end(), in, address);
    std::transform(call.results.begin(), call.results.end(), out, address);
    run(prepare(call), executor, in, out);
  };
  return {name, uses, std::move(operands), results, attributes, to_keep, once};
}

Operand data(std::string_view name, std::optional<Type> type = {}) { return {name, type, true}; }

template <class Plan>
std::unique_ptr<double[]> workspace(const Plan& plan) {
  return std::unique_ptr<double[]>(new double[plan.workspace_size]);
}

constexpr auto kRunOnInput = [](const auto& plan, Executor& executor, Inputs in, Outputs out) {
  plan.run(executor, *in, *out);
};
constexpr auto kRunOnAll = [](const auto& plan, Executor& executor, Inputs in, Outputs out) {
  plan.run(executor, in, *out);
};

// The operands are one input and then its parameters, in the order in which the kernel reads them.
template <class Select>
Operator elementwise(std::string_view name, unsigned uses, std::vector<Operand> operands,
                     unsigned attributes, Select select) {
  const auto prepare = [=](const Call& call) {
    const Kernels& kernels = call.backend.kernels;
    const auto* kernel = select(kernels, call.input().type, call.result().type, call.options);
    return ElementwisePlan(kernel, {call.input()}, call.operands.after(1), call.result(),
                           call.options.range, name == "requantize" ? kernels.look_up : nullptr);
  };
  return describe(name, uses, std::move(operands), 1, attributes, prepare,
                  [](const ElementwisePlan& plan, Executor& executor, Inputs in, Outputs out) {
                    plan.run(executor, {{*in}, *out});
                  });
}

// The operator has two operands of data. `run` takes the plan, an Executor, those and the result.
template <class Prepare, class RunPlan>
Operator of_two(std::string_view name, unsigned uses, std::vector<Operand> operands,
                unsigned attributes, Prepare prepare, RunPlan run) {
  size_t second = 1;
  while (!operands.at(second).is_data) ++second;
  return describe(name, uses, std::move(operands), 1, attributes, prepare,
                  [=](const auto& plan, Executor& executor, Inputs in, Outputs out) {
                    run(plan, executor, *in, in[second], *out);
                  });
}

// The second version takes the outliers out of the rows. The third also takes coded panels.
Operator block_product(int version) {
  Operator op = describe(
      "block_product", Operator::kTarget, {}, 0, kBits | (version < 3 ? 0u : kNumbers),
      [](const Call& c) {
        const BlockCoding coding = as_coding(c.options.bits, c.options.numbers);
        return prepare_block_product(c.backend, c.threads, c.operands, c.results, coding,
                                     c.op.version > 1);
      },
      [](const auto& plan, Executor& executor, Inputs, Outputs) {
        plan.run(executor, std::unique_ptr<uint8_t[]>(new uint8_t[plan.workspace_bytes]).get());
      });
  op.version = version;
  return op;
}

std::vector<Operand> operator+(std::vector<Operand> first, const std::vector<Operand>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Operator> list_operators() {
  using Operands = std::vector<Operand>;
  constexpr unsigned kTarget = Operator::kTarget, kStep = Operator::kStep, kBoth = kTarget | kStep;
  constexpr unsigned kCodes = kRounding | kRange, kLayer = kCodes | kWindows | kWeightLayout;
  const Operands of_input = {{"input_scale", kFloat}, {"input_zero_point", kInt}};
  const Operands of_result = {{"scale", kFloat}, {"zero_point", kFloat}};
  const Operands floats = Operands{data("x")} + of_result;
  const Operands codes = Operands{data("input")} + of_input;
  const Operands layer =
      codes +
      Operands{
          data("weights"), {"weight_scale", kFloat}, {"weight_zero_point", kInt}, {"bias", kInt}} +
      of_result;
  const auto run_two = [](const auto& plan, auto&&... given) { plan.run(given...); };
  const auto look_up = [](const Call& c) {
    return prepare_look_up(c.backend.kernels, c.input(), c["table"], c.result());
  };
  const auto float_rows = [](const Call& c) {
    const bool normalizes = c.op.attributes & kNormalization;
    return prepare_float_rows(c.backend.kernels, c.threads, c.operands, c.result(), c.options.range,
                              normalizes ? std::optional(c.options.normalization) : std::nullopt);
  };
  return {
      elementwise("quantize", kBoth, floats, kCodes,
                  [](const Kernels& k, Type from, Type to, auto& o) {
                    return k.quantize(from, to, o.rounding);
                  }),
      elementwise(
          "dequantize", kBoth, codes, 0,
          [](const Kernels& k, Type from, Type to, auto&) { return k.dequantize(from, to); }),
      elementwise("requantize", kBoth, codes + of_result, kCodes,
                  [](const Kernels& k, Type from, Type to, auto& o) {
                    return k.requantize(from, to, o.rounding);
                  }),
      elementwise("fake_quantize", kTarget, floats, kCodes,
                  [](const Kernels& k, Type from, Type to, auto& o) {
                    require(from == to, "x has the wrong dtype");
                    return k.fake_quantize(from, o.rounding);
                  }),
      elementwise(
          "output_stage", kTarget,
          {data("acc", kInt),
           {"bias", kInt},
           {"multiplier", kInt},
           {"shift", kInt},
           {"zero_point", kInt},
           {"min", kInt},
           {"max", kInt}},
          kCodes,
          [](const Kernels& k, Type, Type to, auto& o) { return k.output_stage(to, o.rounding); }),
      // Each sum is of `summands` codes, and must still fit in an int32 without their zero points.
      // It is divided by the positive `divisor`, and rounded once.
      elementwise(
          "round_sums", kBoth,
          Operands{data("sums", kInt), {"summands", kInt}, {"divisor", kInt}} + of_input +
              of_result,
          kCodes,
          [](const Kernels& k, Type, Type to, auto& o) { return k.round_sums(to, o.rounding); }),
      // Its results are the cotangents of `x`, of the scale and of the zero point.
      describe(
          "fake_quantize_gradient", kTarget, floats + Operands{data("cotangent")}, 3, kCodes,
          [](const Call& c) {
            const Spec x = c.input(), cotangent = c["cotangent"];
            require(x.type == c.result().type && cotangent.type == x.type,
                    "x or cotangent has the wrong dtype");
            return ReductionPlan(
                c.backend.kernels.fake_quantize_gradient(x.type, c.options.rounding), Combine::kSum,
                c.result(), {x, cotangent}, c.from("scale").first(2), c.options.range,
                {c.results[1], c.results[2]});
          },
          [cotangent = floats.size()](const auto& plan, Executor& executor, Inputs in,
                                      Outputs out) {
            plan.run(executor, {{*in, in[cotangent]}, *out}, out[1], out[2], workspace(plan).get());
          }),
      // Its results are how far the finite floats reach above zero, and how far below.
      describe(
          "extent", kTarget, {data("x")}, 2, 0,
          [](const Call& c) {
            return prepare_extent(c.backend.kernels, c.input(), c.results[0], c.results[1]);
          },
          [](const auto& plan, Executor& executor, Inputs in, Outputs out) {
            plan.run(executor, {{*in}, nullptr}, out[0], out[1], workspace(plan).get());
          }),
      // Its results are the codes, their scale and their zero point.
      describe(
          "quantize_dynamic", kTarget, {data("x")}, 3, kCodes | kSymmetric,
          [](const Call& c) {
            return prepare_quantize_dynamic(c.backend.kernels, c.threads, c.input(), c.result(),
                                            c.results[1], c.results[2], c.options,
                                            c.options.symmetric);
          },
          [](const auto& plan, Executor& executor, Inputs in, Outputs out) {
            plan.run(executor, *in, out[0], out[1], out[2], workspace(plan).get());
          }),
      // kernels/binary_parameters.h says what its parameters mean.
      of_two("binary", kBoth,
             Operands{data("a"),
                      {"a_scale", kFloat},
                      {"a_zero_point", kInt},
                      data("b"),
                      {"b_scale", kFloat},
                      {"b_zero_point", kInt}} +
                 of_result + Operands{{"factor", kFloat}, {"low", kFloat}, {"high", kFloat}},
             kCodes | kOperation, prepare_binary,
             [](const auto& plan, Executor& executor, const void* a, const void* b, void* result) {
               plan.run(executor, {{a, b}, result});
             }),
      of_two("product", kBoth, layer, kLayer, prepare_layer, run_two),
      // Its input is int16, and its whole bias is `bias + 2^32 * bias_high`.
      of_two("wide_product", kBoth, layer + Operands{{"bias_high", kInt}}, kLayer, prepare_layer,
             run_two),
      of_two(
          "take_rows", kStep, {data("ids", kInt), data("table")}, 0,
          [](const Call& c) { return prepare_take_rows(c["ids"], c["table"], c.result()); },
          run_two),
      describe(
          "lstm", kStep,
          {data("input_sums", kInt),
           {"recurrent_weights", Type::kInt8},
           {"factors", kInt},
           {"output_stage", kInt},
           {"tables", Type::kInt16}},
          1, kRange | kNumbers,
          [](const Call& c) {
            return LstmPlan(
                c.backend, c.threads,
                {c.input(), c["recurrent_weights"], c["factors"], c["output_stage"], c["tables"]},
                c.result(), c.options.range, c.options.numbers);
          },
          kRunOnInput),
      describe("look_up", kBoth, {data("input"), {"table"}}, 1, 0, look_up, kRunOnInput),
      describe("wide_look_up", kBoth, {data("input"), {"table"}}, 1, 0, look_up, kRunOnInput),
      describe(
          "sum", kBoth, {data("input")}, 1, 0,
          [](const Call& c) { return prepare_sum(c.backend.kernels, c.input(), c.result()); },
          kRunOnInput),
      describe(
          "pool", kBoth, {data("images")}, 1, kWindows,
          [](const Call& c) {
            return prepare_pool(c.backend.kernels, c.threads, c.input(), c.result(),
                                c.options.windows);
          },
          kRunOnInput),
      describe(
          "resize", kBoth, {data("images"), {"row_blends", kInt}, {"column_blends", kInt}}, 1,
          kRounding,
          [](const Call& c) {
            return prepare_resize(c.backend.kernels, c.threads, c.input(), c["row_blends"],
                                  c["column_blends"], c.result(), c.options.rounding);
          },
          kRunOnInput),
      describe(
          "softmax", kBoth,
          Operands{data("input"), {"table", kInt}, {"exponent_step", kFloat}} + of_result, 1,
          kCodes | kLogarithm,
          [](const Call& c) {
            return prepare_softmax(c.backend.kernels, c.input(), c["table"],
                                   c.from("exponent_step"), c.result(), c.options,
                                   c.options.logarithm);
          },
          kRunOnInput),
      describe(
          "wide_softmax", kBoth,
          {data("input"),
           {"pieces", kInt},
           {"multiplier", kInt},
           {"shift", kInt},
           {"zero_point", kInt}},
          1, kRange,
          [](const Call& c) {
            return prepare_wide_softmax(c.backend.kernels, c.threads, c.input(), c["pieces"],
                                        c.from("multiplier"), c.result(), c.options.range);
          },
          kRunOnInput),
      describe("masked_softmax", kBoth, codes + of_result + Operands{data("mask", kFloat)}, 1,
               kRange, float_rows, kRunOnAll),
      describe("normalize", kBoth,
               codes + of_result + Operands{{"gain", kFloat}, {"offset", kFloat}}, 1,
               kRange | kNormalization, float_rows, kRunOnAll),
      // Its results are the scale that the weights get, the bias in steps, and a check.
      describe(
          "weight_scale", kTarget,
          {{"weights", kFloat},
           {"bias", kFloat},
           {"input_scale", kFloat},
           {"weight_scale", kFloat},
           {"result_scale", kFloat}},
          3, 0,
          [](const Call& c) {
            return prepare_weight_scale(
                {c["weights"], c["bias"], c["input_scale"], c["weight_scale"], c["result_scale"]},
                c.results[0], c.results[1], c.results[2]);
          },
          [](const auto& plan, Executor&, Inputs, Outputs out) {
            plan.run(static_cast<float*>(out[0]), static_cast<int32_t*>(out[1]),
                     static_cast<float*>(out[2]));
          }),
      describe(
          "write_windows", kTarget, {data("array"), data("windows"), data("starts", kInt)}, 1,
          kClips,
          [](const Call& c) {
            return WriteWindowsPlan(c["array"], c["windows"], c["starts"], c.result(),
                                    c.options.clips);
          },
          [](const auto& plan, Executor&, Inputs in, Outputs out) {
            plan.run(in[0], in[1], in[2], *out);
          }),
      // The headers of the rest describe their operands.
      describe(
          "attention", kTarget, {}, 0, kNumbers | kFill,
          [](const Call& c) {
            return AttentionPlan(c.backend, c.operands, c.results, c.options.numbers,
                                 c.options.fill);
          },
          [](const auto& plan, Executor& executor, Inputs, Outputs) { plan.run(executor); }),
      block_product(1),
      block_product(2),
      block_product(3),
      describe(
          "move", kStep, {}, 0, kNumbers,
          [](const Call& c) {
            return MovePlan(c.backend.fused, c.operands, c.result(), c.options.numbers);
          },
          kRunOnAll),
  };
}

}  // namespace

const std::vector<Operator>& operators() {
  // It is never destroyed, since a program may still run while the process exits.
  static const auto& listed = *new std::vector<Operator>(list_operators());
  return listed;
}

const Operator& find_operator(std::string_view name) {
  for (const Operator& op : operators()) {
    if (op.name == name) return op;
  }
  throw std::invalid_argument("unknown name '" + std::string(name) + "'");
}

size_t Operator::index_of(std::string_view operand) const {
  for (size_t index = 0; index < operands.size(); ++index) {
    if (operands[index].name == operand) return index;
  }
  throw std::logic_error(std::string(name) + " has no operand " + std::string(operand));
}

void Operator::check(Tensors given, Tensors wanted) const {
  require(operands.empty() ? given.count > 0 && wanted.count > 0
                           : given.count == operands.size() && wanted.count == results,
          "the number of buffers is wrong");
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].type) require_type(given[i], *operands[i].type, operands[i].name.data());
  }
}

std::array<Tensor, kMaxParameters> binary_parameters(const Call& call) {
  require_type(call["b"], call["a"].type, "b");
  std::array<Tensor, kMaxParameters> parameters;
  for (size_t i = 0, count = 0; i < call.operands.count; ++i) {
    if (!call.op.operands[i].is_data) parameters.at(count++) = call.operands[i];
  }
  return parameters;
}

ElementwisePlan prepare_binary(const Call& call) {
  const auto parameters = binary_parameters(call);
  const Options& options = call.options;
  const auto* kernel = call.backend.kernels.binary(options.operation, call["a"].type,
                                                   call.result().type, options.rounding);
  return {kernel,
          {call["a"], call["b"]},
          {parameters.data(), parameters.size()},
          call.result(),
          options.range};
}

ProductPlan prepare_layer(const Call& c) {
  const bool is_wide = c.op.name == "wide_product";
  require((c.input().type == Type::kInt16) == is_wide, "the input has the wrong dtype");
  return prepare_product(c.backend, c.threads,
                         {c.input(), c["input_scale"], c["input_zero_point"], c["weights"],
                          c["weight_scale"], c["weight_zero_point"], c["bias"], c["scale"],
                          c["zero_point"], c[is_wide ? "bias_high" : "bias"]},
                         c.result(), c.options);
}

}  // namespace jq
