// Measures how far the finite floats reach above and below zero.
#pragma once

#include "runtime/reduction.h"

namespace jq {

inline ReductionPlan prepare_extent(const Kernels& kernels, Spec x, Spec above, Spec below) {
  return {kernels.extent(x.type), Combine::kMax, x, {x}, {}, {}, {above, below}};
}

}  // namespace jq
