// An elementwise operation, for the CPU's loops and CUDA's alike, is a struct of vectors, its
// fields, with
//
//   static Op prepare(Parameters, CodeRange);    from kLanes parameter sets
//   I32 unusual() const;                         nonzero in lanes that the fast arithmetic can't do
//   Vector operator()(Vector, Mode) const;       or with two vectors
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
  bool unusual;
};

}  // namespace jq::JQ_ISA
