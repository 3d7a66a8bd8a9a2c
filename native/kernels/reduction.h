// The loops of elementwise kernels that also gather two totals for each parameter set. Their
// operation is as in operation.h, but with
//
//   static constexpr int kInputs;  static constexpr bool kHasOutput;
//   static constexpr Combine kCombine;
//   F32 operator()(const F32* inputs, Mode, Totals&) const;
//
// Inputs of zero must leave the totals as they are, since ragged ends are padded with them.
#pragma once

#include "kernels/elementwise.h"

namespace jq::JQ_ISA {

struct Totals {
  F32 first, second;
};

// One step, of whose elements the first `count` belong to it.
template <class Op, class T, class OpAt>
JQ_INLINE void reduce_step(const Tile& tile, int64_t at, int64_t count, Mode mode, Totals* totals,
                           OpAt op_at) {
  static constexpr int32_t kPlaces[kMaxStep] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                                11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                                22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  F32 outputs[kUnroll];
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) {
    F32 inputs[Op::kInputs];
    JQ_UNROLL
    for (int k = 0; k < Op::kInputs; ++k) {
      const T* from = static_cast<const T*>(tile.input[k]) + at;
      if (i == 0) prefetch_step(from);
      inputs[k] = load(from + i * kLanes);
      if (count < kStep) {
        inputs[k] = load(kPlaces + i * kLanes) < int32_t(count) ? inputs[k] : splat(0.0f);
      }
    }
    outputs[i] = op_at(i * kLanes)(inputs, mode, totals[i]);
  }
  if constexpr (Op::kHasOutput) store(static_cast<T*>(tile.output) + at, outputs);
}

template <Combine kCombine>
JQ_INLINE void fold_into(float& total, const Totals* totals, F32 Totals::* member) {
  const auto combine = [](F32 a, F32 b)
                           JQ_LAMBDA { return kCombine == Combine::kSum ? a + b : max(a, b); };
  F32 lanes = totals[0].*member;
  JQ_UNROLL
  for (int i = 1; i < kUnroll; ++i) lanes = combine(lanes, totals[i].*member);
  lanes = combine(fold_lanes(lanes, combine), splat(total));
  total = load_as<float>(&lanes);
}

template <class Op, class T>
void reduce_by_row(const Tile& shared) {
  const Tile tile = shared;
  with_mode(tile, [&](Mode mode) JQ_LAMBDA {
    for_each_row(tile, [&](int64_t row, int64_t at, int64_t end) JQ_LAMBDA {
      const Op op = load_row<Op>(*tile.fields, row);
      const auto op_at = [&](int) JQ_LAMBDA { return op; };
      Totals totals[kUnroll] = {};
      for (; at + kStep <= end; at += kStep)
        reduce_step<Op, T>(tile, at, kStep, mode, totals, op_at);
      if (at < end) reduce_step<Op, T>(tile, at, end - at, mode, totals, op_at);
      fold_into<Op::kCombine>(tile.totals->column[0][row], totals, &Totals::first);
      fold_into<Op::kCombine>(tile.totals->column[1][row], totals, &Totals::second);
    });
  });
}

template <class Op, class T>
void reduce_by_lane(const Tile& shared) {
  const Tile tile = shared;
  with_mode(tile, [&](Mode mode) JQ_LAMBDA {
    for_each_step(tile, [&](int64_t at, int64_t set) JQ_LAMBDA {
      float *first = tile.totals->column[0] + set, *second = tile.totals->column[1] + set;
      Totals totals[kUnroll];
      JQ_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        totals[i] = {load(first + i * kLanes), load(second + i * kLanes)};
      }
      reduce_step<Op, T>(tile, at, kStep, mode, totals, [&](int offset) JQ_LAMBDA {
        return load_lanes<Op>(*tile.fields, set + offset);
      });
      JQ_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        store_as(first + i * kLanes, totals[i].first);
        store_as(second + i * kLanes, totals[i].second);
      }
    });
  });
}

template <class Op, class T>
constexpr ElementwiseKernel kReduction = {prepare<Op>, reduce_by_row<Op, T>, reduce_by_lane<Op, T>};

}  // namespace jq::JQ_ISA
