// A step of a plan that runs its operator as a single call would, on dense tensors.
#pragma once

#include <functional>

#include "plan/graph.h"

namespace jq {

// It takes the address of every operand, in their order, and borrows the data of the constants.
using GeneralRun = std::function<void(Executor&, const void* const* operands, void* result)>;

GeneralRun prepare_general(const Step&, const Backend&, int64_t threads);

ProductPlan prepare_product(const Step&, const Backend&, int64_t threads);

// Throws unless every step suits its operator. The passes rely on that.
void check(const Graph&, const Backend&);

}  // namespace jq
