// An elementwise operation, for the CPU's loops and CUDA's alike, is a struct of vectors, its
// fields, with
//
//   static Op prepare(Parameters, CodeRange);    from kLanes parameter sets
//   I32 needs_general() const;                   nonzero in the lanes that need general arithmetic
//   Vector operator()(Vector, Mode) const;       or with two vectors
//
// Its quick arithmetic is right for common parameters only. The general one is right for all.
#pragma once

#include "kernels/memory.h"

namespace jq::JQ_ISA {

// kLanes parameter sets, indexed in the order of the call's operands.
struct Parameters {
  const int32_t* first;
  int stride;

  JQ_INLINE I32 integer(int index) const { return load(first + index * stride); }
  JQ_INLINE F32 real(int index) const { return bit_cast<F32>(integer(index)); }
};

struct Mode {
  CodeRange range;
  bool general;
};

}  // namespace jq::JQ_ISA
