// The time steps of an integer LSTM with no peepholes, normalization or projection, from a state of
// zeros. jaxquant/ops/_recurrent/planned.py describes its operands.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "operators/product.h"

namespace jq {

struct LstmOperands {
  Spec input_sums;
  Tensor weights, factors, output_stage, tables;
};

class LstmPlan {
 public:
  // The numbers are the bits after the cell state's point, its bound or 0, and whether products are
  // rounded twice.
  LstmPlan(const Backend& backend, int64_t threads, const LstmOperands& given, Spec result,
           CodeRange range, Shape numbers)
      : kernel_(backend.kernels.lstm_gates), weights_(given.weights.data) {
    require(result.shape.count >= 2 && result.size() > 0 && result.item_size() == 1 &&
                numbers.count == 3 && numbers[0] >= 9 && numbers[0] <= 15 && numbers[1] >= 0 &&
                numbers[1] <= INT16_MAX,
            "the result or the numbers do not describe an LSTM");
    const int64_t units = result.shape.back(), gates = given.input_sums.size() / result.size();
    steps_ = result.shape[result.shape.count - 2], examples_ = result.size() / steps_ / units;
    require((gates == 3 || gates == 4) && given.input_sums.size() == gates * result.size() &&
                given.factors.size() == 4 * gates * units && given.output_stage.size() == 4 &&
                given.tables.size() == 3 * kLstmTableSize && given.weights.shape.count >= 4,
            "the operands do not match the result");
    const auto* stage = static_cast<const int32_t*>(given.output_stage.data);
    const int32_t bound = numbers[1];
    step_ = {};
    step_.gates = gates, step_.units = units, step_.range = checked(range, result.type);
    step_.factors = static_cast<const int32_t*>(given.factors.data);
    step_.tables = static_cast<const int16_t*>(given.tables.data);
    step_.multiplier = stage[0], step_.shift = stage[1];
    step_.zero_point = std::clamp(stage[2], range.min, range.max);
    first_output_ = stage[3];
    step_.cell_point = numbers[0], step_.rounds_twice = numbers[2];
    step_.cell_range = bound ? CodeRange{-bound, bound} : CodeRange{INT16_MIN, INT16_MAX};
    product_ = prepare_recurrence(backend, threads, given, result.type);
  }

  void run(Executor& executor, const void* input_sums, void* result) const {
    // Computing the gates of a unit is as much work as so many cheap elements.
    constexpr int64_t kUnitCost = 64;
    const int64_t units = step_.units, columns = step_.gates * units;
    std::vector<int32_t> cells(examples_ * units), sums(examples_ * columns);
    std::vector<uint8_t> outputs(examples_ * units, first_output_);
    for (int64_t time = 0; time < steps_; ++time) {
      product_.run(executor, outputs.data(), weights_, sums.data());
      parallel_for_ranges(executor, examples_, kUnitCost * units, [&](int64_t begin, int64_t end) {
        LstmStep step = step_;
        for (int64_t example = begin; example < end; ++example) {
          const int64_t row = example * steps_ + time;
          step.from_input = static_cast<const int32_t*>(input_sums) + row * columns;
          step.from_state = &sums[example * columns];
          step.cell = &cells[example * units], step.output = &outputs[example * units];
          kernel_(step);
          std::memcpy(static_cast<uint8_t*>(result) + row * units, step.output, units);
        }
      });
    }
  }

 private:
  // Prepares the product of the last outputs and the recurrent weights, which gives bare sums.
  ProductPlan prepare_recurrence(const Backend& backend, int64_t threads, const LstmOperands& given,
                                 Type type) const {
    static constexpr int64_t kOnes[] = {1, 1, 1, 1}, kZeros[] = {0, 0, 0, 0};
    static float one = 1;
    static int32_t zero = 0;
    const int64_t outputs[] = {examples_, 1, 1, step_.units};
    const int64_t sums[] = {examples_, 1, 1, step_.gates * step_.units};
    const Shape single = {kOnes, 4}, pair = {kOnes, 2}, panels = given.weights.shape;
    const Tensor scale = {{Type::kFloat32, single}, &one}, none = {{Type::kInt32, single}, &zero};
    const Tensor zero_point = {none, static_cast<int32_t*>(given.output_stage.data) + 3};
    const Tensor weights = {{given.weights.type, panels.after(panels.count - 4)}, nullptr};
    ProductOptions options;
    options.rounding = Rounding::kDouble, options.range = {INT8_MIN, INT8_MAX};
    options.windows = {pair, pair, pair, {kZeros, 4}}, options.format = WeightFormat::kQuadPanels;
    options.low = -INFINITY, options.high = INFINITY;
    return prepare_product(
        backend, threads,
        {{type, {outputs, 4}}, scale, zero_point, weights, scale, none, none, scale, scale, none},
        {Type::kInt32, {sums, 4}}, options);
  }

  void (*kernel_)(const LstmStep&);
  const void* weights_;
  int64_t steps_, examples_;
  uint8_t first_output_;
  LstmStep step_;
  ProductPlan product_;
};

}  // namespace jq
