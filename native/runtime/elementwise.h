// Drives an elementwise kernel over arrays whose inputs and parameters broadcast in any way.
#pragma once

#include <initializer_list>

#include "runtime/buffers.h"

namespace jq {

using Buffers = std::initializer_list<ffi::AnyBuffer>;

// Parameters are 32-bit, in the order that the kernel expects. A null kernel is reported as an
// unsupported combination of dtypes and rounding.
void run_elementwise(ffi::ThreadPool& pool, const ElementwiseKernel* kernel, Buffers inputs,
                     Buffers parameters, CodeRange range, const ffi::AnyBuffer& result);

}  // namespace jq
