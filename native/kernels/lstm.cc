// The gates of an integer LSTM; jaxquant/ops/_recurrent/gates.py defines them.
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

using Rescaler = GeneralRescaler<Rounding::kDouble>;

JQ_INLINE I32 saturate(I32 x) { return clamp(x, CodeRange{INT16_MIN, INT16_MAX}); }

JQ_INLINE I32 activate(const int16_t* table, I32 x) {
  int32_t each[kLanes];
  store_as(each, x);
  for (int32_t& one : each) one = table[one - INT16_MIN];
  return load(each);
}

// Divides a product of two 16-bit numbers by 2^count, and rounds ties away from zero.
JQ_INLINE I32 scale_down(I32 product, int count, bool rounds_twice) {
  if (rounds_twice) product = (product + 1) >> 1, --count;
  return (product + (1 << count >> 1) + (product >> 31)) >> count;
}

// Computes `count` units from `first` on, which are at most a vector.
JQ_INLINE void compute_units(const LstmStep& step, int64_t first, int count) {
  const auto read = [&](const int32_t* from) JQ_LAMBDA {
    if (count == kLanes) return load(from);
    int32_t some[kLanes] = {};
    __builtin_memcpy(some, from, count * sizeof *from);
    return load(some);
  };
  const int64_t columns = step.gates * step.units;
  const auto gate = [&](int index, const int16_t* table) JQ_LAMBDA {
    const int64_t at = index * step.units + first;
    const auto rescaled = [&](const int32_t* sums, const int32_t* factors) JQ_LAMBDA {
      return Rescaler::make({read(factors + at), read(factors + columns + at)})(read(sums + at));
    };
    const I32 from_state = rescaled(step.from_state, step.factors + 2 * columns);
    return activate(table, saturate(saturate(rescaled(step.from_input, step.factors)) +
                                    clamp(from_state, CodeRange{-(1 << 16), 1 << 16})));
  };
  const int16_t *sigmoid = step.tables, *gate_tanh = sigmoid + kLstmTableSize;
  const int last = step.gates - 1;
  const I32 forget = gate(last - 2, sigmoid),
            input = last == 3 ? gate(0, sigmoid) : INT16_MAX - forget;
  const I32 kept = scale_down(forget * read(step.cell + first), 15, step.rounds_twice);
  const I32 update =
      scale_down(input * gate(last - 1, gate_tanh), 30 - step.cell_point, step.rounds_twice);
  const I32 cell = clamp(kept + update, step.cell_range);
  const I32 hidden = gate(last, sigmoid) * activate(gate_tanh + kLstmTableSize, cell);
  const I32 steps = Rescaler::make({splat(step.multiplier), splat(step.shift)})(hidden);
  const CodeRange centred = {step.range.min - step.zero_point, step.range.max - step.zero_point};
  int32_t cells[kLanes], codes[kLanes];
  store_as(cells, cell), store_as(codes, clamp(steps, centred) + step.zero_point);
  for (int i = 0; i < count; ++i)
    step.cell[first + i] = cells[i], step.output[first + i] = codes[i];
}

}  // namespace

void lstm_gates(const LstmStep& shared) {
  const LstmStep step = shared;  // a copy, which stores of bytes cannot alias
  int64_t first = 0;
  for (; first + kLanes <= step.units; first += kLanes) compute_units(step, first, kLanes);
  if (first < step.units) compute_units(step, first, step.units - first);
}

}  // namespace jq::JQ_ISA
