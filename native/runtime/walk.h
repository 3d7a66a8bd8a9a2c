// Walks an elementwise kernel over arrays whose inputs and parameters broadcast in any way.
#pragma once

#include <initializer_list>

#include "runtime/broadcast.h"
#include "runtime/buffers.h"

namespace jq {

using Buffers = std::initializer_list<ffi::AnyBuffer>;
using Shape = ffi::Span<const int64_t>;

// One call: its operands, and the pattern in which the parameters vary over the flat shape.
struct Plan {
  // The shape must not be empty. A reduction has two totals, and may have no output.
  Plan(const ElementwiseKernel& kernel, Shape shape, Buffers inputs, Buffers parameters,
       CodeRange range, const ffi::AnyBuffer* output, Buffers totals = {});

  const ElementwiseKernel& kernel;
  CodeRange range;
  std::byte* output = nullptr;
  size_t output_item_size = 0;
  int input_count = 0, parameter_count = 0;
  BroadcastView inputs[kMaxInputs], parameters[kMaxParameters], totals[2];
  bool inputs_are_dense = true;

  // By row: each `period` elements share a parameter set. By lane: the sets repeat every `period`
  // elements, within each `slab` of elements.
  bool by_row;
  int64_t period = 1, slab = 1;
};

// What one walk gathers of a total: its elements from offset `first` on.
struct Share {
  Combine combine;
  int64_t first;
  double* values;
};

inline double combine(Combine how, double a, double b) {
  return how == Combine::kSum ? a + b : std::max(a, b);
}

// Computes the elements from `begin` to `end`. A reduction adds to its two `shares`.
void walk(const Plan& plan, int64_t begin, int64_t end, const Share* shares = nullptr);

// Throws unless there is a kernel and every operand broadcasts to `shape`.
void require_walkable(const ElementwiseKernel* kernel, Shape shape,
                      std::initializer_list<Buffers> operands);

}  // namespace jq
