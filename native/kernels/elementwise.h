// The loops shared by all elementwise kernels.
#pragma once

#include "kernels/operation.h"

namespace jq::JQ_ISA {

template <class Op>
struct Fields {
  static constexpr int kCount = sizeof(Op) / sizeof(I32);
  static_assert(kCount <= kMaxFields);
  I32 vector[kCount];
};

template <class Op>
JQ_INLINE Op load_lanes(const FieldTable& table, int64_t first) {
  Fields<Op> fields;
  JQ_UNROLL
  for (int i = 0; i < fields.kCount; ++i) fields.vector[i] = load(&table.column[i][first]);
  return bit_cast<Op>(fields);
}

template <class Op>
JQ_INLINE Op load_row(const FieldTable& table, int64_t row) {
  Fields<Op> fields;
  JQ_UNROLL
  for (int i = 0; i < fields.kCount; ++i) fields.vector[i] = splat(table.column[i][row]);
  return bit_cast<Op>(fields);
}

JQ_INLINE bool any(I32 flags) { return any_negative(flags != 0 ? splat(-1) : splat(0)); }

template <class Op>
bool prepare(const ParameterTable& parameters, int count, CodeRange range, FieldTable& table) {
  I32 general = splat(0);
  for (int first = 0; first < count; first += kLanes) {
    const Op op = Op::prepare(
        Parameters{parameters.column[0] + first, sizeof parameters.column[0] / sizeof(int32_t)},
        range);
    general |= op.needs_general();
    const auto fields = bit_cast<Fields<Op>>(op);
    JQ_UNROLL
    for (int i = 0; i < fields.kCount; ++i) store_as(&table.column[i][first], fields.vector[i]);
  }
  return any(general);
}

template <int kInputs, class In, class Out, class OpAt>
JQ_INLINE void map_step(const Tile& tile, int64_t at, Mode mode, OpAt op_at) {
  typename Widened<In>::Vector inputs[kInputs][kUnroll];
  typename Widened<Out>::Vector outputs[kUnroll];
  JQ_UNROLL
  for (int i = 0; i < kInputs; ++i) {
    const In* from = static_cast<const In*>(tile.input[i]) + at;
    prefetch_step(from);
    load_step(from, inputs[i]);
  }
  JQ_UNROLL
  for (int i = 0; i < kUnroll; ++i) {
    if constexpr (kInputs == 1) {
      outputs[i] = op_at(i * kLanes)(inputs[0][i], mode);
    } else {
      outputs[i] = op_at(i * kLanes)(inputs[0][i], inputs[1][i], mode);
    }
  }
  store(static_cast<Out*>(tile.output) + at, outputs);
}

// Compiles `loop` twice, so that the usual arithmetic carries no trace of the general one.
template <class Loop>
JQ_INLINE void with_mode(const Tile& tile, Loop loop) {
  if (__builtin_expect(tile.general, false)) {
    loop(Mode{tile.range, true});
  } else {
    loop(Mode{tile.range, false});
  }
}

// Calls visit(row, begin, end) for each row of a tile that is walked by row.
template <class Visit>
JQ_INLINE void for_each_row(const Tile& tile, Visit visit) {
  int64_t row = tile.phase / tile.period;
  int64_t row_end = (row + 1) * tile.period - tile.phase;
  for (int64_t at = 0; at < tile.size; at = row_end, row_end += tile.period, ++row) {
    visit(row, at, row_end < tile.size ? row_end : tile.size);
  }
}

// Calls visit(at, set) for each step of a tile that is walked by lane.
template <class Visit>
JQ_INLINE void for_each_step(const Tile& tile, Visit visit) {
  int64_t set = tile.phase % tile.period;
  for (int64_t at = 0; at < tile.size; set -= tile.period) {
    const int64_t left = tile.size - at, in_period = tile.period - set;
    const int64_t end = at + (left < in_period ? left : in_period);
    for (; at < end; at += kStep, set += kStep) visit(at, set);
  }
}

template <class Op, class In, class Out, int kInputs = 1>
void by_row(const Tile& shared) {
  const Tile tile = shared;  // a copy, which stores of bytes cannot alias
  with_mode(tile, [&](Mode mode) JQ_LAMBDA {
    for_each_row(tile, [&](int64_t row, int64_t at, int64_t end) JQ_LAMBDA {
      const Op op = load_row<Op>(*tile.fields, row);
      // A row's last step runs into the next row, which then overwrites those elements.
      for (; at < end; at += kStep) {
        map_step<kInputs, In, Out>(tile, at, mode, [&](int) JQ_LAMBDA { return op; });
      }
    });
  });
}

template <class Op, class In, class Out, int kInputs = 1>
void by_lane(const Tile& shared) {
  const Tile tile = shared;
  with_mode(tile, [&](Mode mode) JQ_LAMBDA {
    for_each_step(tile, [&](int64_t at, int64_t set) JQ_LAMBDA {
      map_step<kInputs, In, Out>(tile, at, mode, [&](int offset) JQ_LAMBDA {
        return load_lanes<Op>(*tile.fields, set + offset);
      });
    });
  });
}

template <class Op, class In, class Out>
constexpr ElementwiseKernel kElementwise = {prepare<Op>, by_row<Op, In, Out>, by_lane<Op, In, Out>};

}  // namespace jq::JQ_ISA
