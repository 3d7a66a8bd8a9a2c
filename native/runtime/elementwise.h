// Runs an elementwise kernel on XLA's threads.
#pragma once

#include "runtime/walk.h"

namespace jq {

// Parameters are 32-bit, in the order that the kernel expects. A null kernel is reported as an
// unsupported combination of dtypes and rounding.
void run_elementwise(ffi::ThreadPool& pool, const ElementwiseKernel* kernel, Buffers inputs,
                     Buffers parameters, CodeRange range, const ffi::AnyBuffer& result);

// The same. From bytes to bytes with one set of parameters, it computes the 256 possible results
// and looks each element up.
void run_through_table(ffi::ThreadPool& pool, const Kernels& kernels,
                       const ElementwiseKernel* kernel, const ffi::AnyBuffer& input,
                       Buffers parameters, CodeRange range, const ffi::AnyBuffer& result);

}  // namespace jq
