// Runs an estimate (see estimates.h) in front of the exact arithmetic of two inputs.
#pragma once

#include <type_traits>

#include "kernels/binary.h"
#include "kernels/estimates.h"

namespace jq::JQ_ISA {

// What takes a byte of the result to or from int8.
JQ_INLINE uint8_t flip_of(CodeRange range) { return range.min < 0 ? 0 : 128; }

// The fields of an operation, and after them those of its estimate.
template <class Exact, class Estimate>
struct Estimated {
  Exact exact;
  Estimate estimate;
  I32 low, high;  // as int8

  JQ_INLINE I32 needs_general() const { return exact.needs_general(); }
};

template <class Prepared, class Estimate, Rounding kRounding>
struct EstimatedPreparation : Estimated<Prepared, Estimate> {
  static JQ_INLINE EstimatedPreparation prepare(Parameters given, CodeRange range) {
    const Bounds bounds = result_bounds<kRounding>(given, range);
    const int32_t flip = flip_of(range);
    return {{Prepared::prepare(given, range),
             Estimate::template make<kRounding>(given, bounds.zero_point - flip), bounds.low - flip,
             bounds.high - flip}};
  }
};

// Estimates are made for so many bytes at a time, and those in doubt are then replaced. A branch
// for each doubt would be mispredicted, which takes longer than the exact arithmetic.
constexpr int64_t kRegister = sizeof(Bytes), kStretch = 128 * kRegister;

// Returns a function that clamps a register of int8, and stores it as codes at a place.
template <class Op>
JQ_INLINE auto storing(const Tile& tile, const Op& op) {
  using Codes = int8_t __attribute__((vector_size(kRegister)));
  return [&tile, low = Codes(as_bytes(op.low)), high = Codes(as_bytes(op.high))](
             int64_t at, Bytes bytes) JQ_LAMBDA {
    const Codes codes = Codes(bytes), raised = codes < low ? low : codes;
    store_as(static_cast<uint8_t*>(tile.output) + at,
             Bytes(raised > high ? high : raised) ^ flip_of(tile.range));
  };
}

// Applies a function of two registers to the inputs at a place.
template <class Function>
JQ_INLINE auto of_inputs(const Tile& tile, const Function& function, int64_t at) {
  const auto *a = static_cast<const uint8_t*>(tile.input[0]) + at,
             *b = static_cast<const uint8_t*>(tile.input[1]) + at;
  prefetch_step(a), prefetch_step(b);
  return function(load_as<Bytes>(a), load_as<Bytes>(b));
}

// Estimates whole registers, lists where those in doubt start, and returns their number.
template <class Op>
JQ_INLINE int estimate(const Tile& tile, const Op& op, int64_t at, int64_t end, int64_t* doubts) {
  const auto guess_at = [&](int64_t place)
                            JQ_LAMBDA { return of_inputs(tile, op.estimate, place); };
  const auto store = storing(tile, op);
  int64_t count = 0;
  const auto take = [&](Guess guess) JQ_LAMBDA {
    doubts[count] = at, count += any_below(guess.fractions, op.estimate.bands());
    store(at, guess.codes);
  };
  // Each guess is made a turn ahead, so that fewer instructions wait for it.
  Guess guess = guess_at(at);
  for (; at + kRegister < end; at += kRegister) take(guess), guess = guess_at(at + kRegister);
  take(guess);
  return count;
}

// Stores compute(op, a, b) for `size` codes from each start, which are whole registers. It is a
// call, so that the estimates keep their registers.
template <class Op, class Compute>
__attribute__((noinline)) void compute_registers(const Tile& shared, int64_t row,
                                                 const int64_t* starts, int count, int64_t size,
                                                 Compute compute) {
  const Tile tile = shared;
  const Op op = load_row<Op>(*tile.fields, row);
  const auto store = storing(tile, op);
  const auto function = [&](Bytes a, Bytes b) JQ_LAMBDA { return compute(op, a, b); };
  for (int i = 0; i < count; ++i) {
    int64_t at = starts[i];
    Bytes codes = of_inputs(tile, function, at);
    for (const int64_t last = at + size - kRegister; at < last; at += kRegister) {
      const Bytes next = of_inputs(tile, function, at + kRegister);
      store(at, codes), codes = next;
    }
    store(at, codes);
  }
}

// Takes `size` codes from each start. It is not inlined, so that the estimates keep their
// registers.
template <class Exact, class In>
__attribute__((noinline)) void compute_exactly(const Tile& shared, int64_t row,
                                               const int64_t* starts, int count, int64_t size) {
  const Tile tile = shared;
  const Exact op = load_row<Exact>(*tile.fields, row);
  for (int i = 0; i < count; ++i) {
    for (int64_t at = starts[i], end = at + size; at < end; at += kStep)
      map_step<2, In, uint8_t>(tile, at, {tile.range, false}, [&](int) JQ_LAMBDA { return op; });
  }
}

// The result must not overlap an input.
template <class Exact, class Estimate, class In, bool kIsFloat>
void estimate_by_row(const Tile& shared) {
  using Op = Estimated<Exact, Estimate>;
  if (shared.general || shared.period < 4 * kRegister) return by_row<Exact, In, uint8_t, 2>(shared);
  const Tile tile = shared;  // a copy, which stores of bytes cannot alias
  for_each_row(tile, [&](int64_t row, int64_t at, int64_t end) JQ_LAMBDA {
    const auto op = load_row<Op>(*tile.fields, row);
    const int64_t whole = at + (end - at) / kRegister * kRegister;
    if constexpr (Estimate::kHasDyadic) {
      if (const int64_t rest = at; rest < whole && first_lane(op.estimate.dyadic.bits) > 0) {
        compute_registers<Op>(shared, row, &rest, 1, whole - rest,
                              [](const Op& own, Bytes a, Bytes b)
                                  JQ_LAMBDA { return own.estimate.dyadic(a, b); });
        at = whole;
      }
    }
    const auto settle = [&](const int64_t* starts, int count, int64_t size) JQ_LAMBDA {
      if constexpr (kIsFloat) {
        compute_registers<Op>(
            shared, row, starts, count, size,
            [flip = flip_of(tile.range)](const Op& own, Bytes a, Bytes b)
                JQ_LAMBDA { return own.exact.template of_bytes<In>(a, b, flip); });
      } else {
        compute_exactly<Exact, In>(shared, row, starts, count, size);
      }
    };
    while (at < whole && first_lane(op.estimate.band) != kAlwaysInDoubt) {
      const int64_t size = whole - at < kStretch ? whole - at : kStretch;
      int64_t doubts[kStretch / kRegister];
      const int count = estimate(tile, op, at, at + size, doubts);
      if (count > 0) settle(doubts, count, kRegister);
      at += size;
      // Other simple ratios have many ties too. Once half of a stretch is in doubt, the row's rest
      // is exact.
      if (const int64_t rest = at; rest < whole && 2 * count * kRegister >= size)
        settle(&rest, 1, whole - rest), at = whole;
    }
    if (const int64_t rest = at; rest < end)
      compute_exactly<Exact, In>(shared, row, &rest, 1, end - rest);
  });
}

// The kernel of `Exact`, with an estimate in front of it if there is one for these types.
template <class Prepared, class Exact, class In, class Out, Rounding kRounding, Binary kOperation>
const ElementwiseKernel* binary_kernel() {
  if constexpr (sizeof(In) == 1 && kOperation <= Binary::kMultiply) {
    using Estimate = std::conditional_t<kOperation == Binary::kMultiply,
                                        ProductEstimate<In, kRounding == Rounding::kDouble>,
                                        SumEstimate<In, kOperation == Binary::kSubtract>>;
    static constexpr ElementwiseKernel kKernel = {
        prepare<EstimatedPreparation<Prepared, Estimate, kRounding>>,
        estimate_by_row<Exact, Estimate, In, !kIsFixedPoint<kRounding>>,
        by_lane<Exact, In, Out, 2>};
    return &kKernel;
  } else {
    return &kBinary<Prepared, Exact, In, Out>;
  }
}

}  // namespace jq::JQ_ISA
