// The operators, each with its name, its named operands and its attributes. The handlers of every
// platform, the prepared plans of models and Python all read this one list, which registry.cc has.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "operators/product.h"
#include "runtime/elementwise.h"

namespace jq {

// The attributes of any operator. Each reads those that its `attributes` list.
struct Options : ProductOptions {
  Binary operation = Binary::kAdd;
  Normalization normalization = {};
  bool logarithm = false, symmetric = false, clips = false;
  float fill = 0;
  int64_t bits = 0;
  Shape numbers = {};
};

enum Attribute : unsigned {
  kRounding = 1 << 0,
  kRange = 1 << 1,
  kWindows = 1 << 2,
  kWeightLayout = 1 << 3,  // and the bounds of the activation
  kOperation = 1 << 4,
  kNormalization = 1 << 5,
  kLogarithm = 1 << 6,
  kSymmetric = 1 << 7,
  kBits = 1 << 8,
  kNumbers = 1 << 9,
  kFill = 1 << 10,
  kClips = 1 << 11,
};

struct Operand {
  std::string_view name;
  std::optional<Type> type = {};  // Without one, the operator checks the type itself.
  // Only the address of data is read when the operator runs. Any other operand is a parameter,
  // whose contents may be read while it is prepared.
  bool is_data = false;
};

struct Call;
// A prepared operator. It takes the addresses of all operands and of all results.
using Run = std::function<void(Executor&, const void* const* operands, void* const* results)>;

struct Operator {
  enum Use { kTarget = 1, kStep = 2 };  // It is a custom-call target, or a step of a model's plan.

  std::string_view name;
  unsigned uses;
  std::vector<Operand> operands;  // If there are none, it checks the number of its buffers itself.
  size_t results;
  unsigned attributes;
  std::function<Run(const Call&)> prepare;
  std::function<void(const Call&, Executor&)> run_once;  // It allocates no prepared operator.
  int version = 1;

  // Exported programs refer to this name, so a released one keeps its operands, attributes and
  // meaning for good: a change takes a new version.
  std::string target() const {
    return "jaxquant_" + std::string(name) + "_v" + std::to_string(version);
  }
  size_t index_of(std::string_view operand) const;
  // Throws unless the buffers have the right numbers, and the types that the operands state.
  void check(Tensors operands, Tensors results) const;
};

// A product in blocks has the most: its rows, and six for each of four results.
constexpr size_t kMaxBuffers = 25;

struct Call {
  const Operator& op;
  Tensors operands, results;
  const Options& options;
  const Backend& backend;
  int64_t threads;

  const Tensor& operator[](std::string_view name) const { return operands[op.index_of(name)]; }
  // Most operators have one input, which is the first operand, and one result.
  const Tensor& input() const { return *operands.begin(); }
  const Tensor& result() const { return *results.begin(); }
  // Gives the operands from the one of this name on.
  Tensors from(std::string_view name) const { return operands.after(op.index_of(name)); }
};

const std::vector<Operator>& operators();
const Operator& find_operator(std::string_view name);

// These serve the callers that need more of a plan than to run it.
std::array<Tensor, kMaxParameters> binary_parameters(const Call&);
ElementwisePlan prepare_binary(const Call&);
ProductPlan prepare_layer(const Call&);

}  // namespace jq
