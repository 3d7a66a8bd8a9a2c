// Runs a reducing kernel on XLA's threads, in an order that does not depend on their number.
#pragma once

#include "runtime/walk.h"

namespace jq {

// Walks `shape`, which is that of `output` if there is one. The two float32 `totals` broadcast to
// it, and each of their elements gathers what it broadcasts to.
void run_reduction(ffi::ThreadPool& pool, const ElementwiseKernel* kernel, Combine how, Shape shape,
                   Buffers inputs, Buffers parameters, CodeRange range,
                   const ffi::AnyBuffer* output, Buffers totals);

}  // namespace jq
