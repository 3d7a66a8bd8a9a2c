// Walks an elementwise kernel over arrays whose inputs and parameters broadcast in any way.
#pragma once

#include "runtime/broadcast.h"

namespace jq {

using Specs = std::initializer_list<Spec>;

// What one walk gathers of a total: its elements from offset `first` on.
struct PartialTotal {
  Combine combine;
  int64_t first;
  double* values;
};

inline double combine(Combine how, double a, double b) {
  return how == Combine::kSum ? a + b : std::max(a, b);
}

struct WalkData {
  const void* inputs[kMaxInputs];
  void* output;
  const PartialTotal* shares = nullptr;     // A reduction adds to two of these.
  const void* const* parameters = nullptr;  // These serve where the plan got no addresses.
};

// The pattern in which the operands repeat over the flat shape of `result`.
struct Walk {
  // A reduction has two totals, and needs no output.
  Walk(const ElementwiseKernel*, Spec result, Specs inputs, Tensors parameters, CodeRange,
       Specs totals = {});

  // Computes the elements from `begin` to `end`.
  void run(int64_t begin, int64_t end, const WalkData&) const;

  const ElementwiseKernel& kernel;
  CodeRange range;
  int64_t size, output_item_size;
  int input_count = 0, parameter_count = 0;
  Broadcast inputs[kMaxInputs], totals[2];
  Parameter parameters[kMaxParameters];
  bool inputs_are_dense = true;

  // By row: each `period` elements share a parameter set. By lane: the sets repeat every `period`
  // elements, within each `slab` of elements.
  bool by_row;
  int64_t period = 1, slab = 1;
  // The fields of a lone parameter set are kept here. Those of many are derived a table at a time.
  bool is_uniform = false, is_general = false;
  int32_t fields[kMaxFields];
};

}  // namespace jq
