#include "runtime/walk.h"

#include <cstring>
#include <numeric>

namespace jq {
namespace {

// A shorter row wastes so much of a step that spreading its parameters over lanes is faster.
constexpr int64_t kMinRowLength = 8;
// Elements of a broadcast input that are copied at a time.
constexpr int64_t kWindowSize = 2048;
// Elements that a reduction's kernel takes at a time, which bounds the error of its float32 sums.
constexpr int64_t kMaxReductionSize = 8192;
// A table is laid out for reuse only if it will serve this many times.
constexpr int64_t kMinReuse = 2;
// A short period is repeated up to this length, so that the loop seldom wraps around.
constexpr int64_t kMinPeriod = kTableSize / 4;

// Fills `filled` sets from `count` of the parameters', and says if they need general arithmetic.
bool derive_fields(const Walk& plan, const void* const* addresses, int64_t first, int64_t count,
                   int64_t filled, FieldTable& fields) {
  const int64_t padded = round_up(filled, kMaxStep);  // A kernel reads whole vectors.
  ParameterTable given;
  for (int i = 0; i < plan.parameter_count; ++i) {
    const Broadcast& parameter = plan.parameters[i];
    int32_t* column = given.column[i];
    parameter.gather(addresses ? addresses[i] : plan.parameters[i].data, first, count, column);
    std::fill(column + count, column + padded, int32_t{column[0]});
  }
  return plan.kernel.prepare(given, filled, plan.range, fields);
}

// One thread's walk over a range of the result.
class Walker {
 public:
  Walker(const Walk& plan, const WalkData& data) : plan_(plan), data_(data), shares_(data.shares) {
    tile_.totals = &totals_;
    tile_.fields = &fields_;
    tile_.range = plan.range;
  }

  void walk(int64_t begin, int64_t end) {
    if (plan_.by_row) return walk_rows(begin, end);
    if (plan_.slab <= kMinReuse * kTableSize) return walk_without_reuse(begin, end);
    for (int64_t stop; begin < end; begin = stop) {
      const int64_t slab_start = begin / plan_.slab * plan_.slab;
      stop = std::min(end, slab_start + plan_.slab);
      if (plan_.period <= kTableSize) {
        walk_short_period(begin, stop, slab_start);
      } else if (stop - begin >= kMinReuse * plan_.period) {
        walk_columns(begin, stop, slab_start);
      } else {
        walk_without_reuse(begin, stop);
      }
    }
  }

  // Adds the table's totals to the shares.
  void hand_over_totals() {
    for (int i = 0; shares_ && i < 2; ++i) {
      const PartialTotal share = shares_[i];
      const float* from = totals_.column[i];
      const auto add = [&](int64_t offset, int64_t length, bool is_repeated) {
        double* to = share.values + (offset - share.first);
        if (is_repeated) {
          double total = *to;
          for (int64_t k = 0; k < length; ++k) total = combine(share.combine, total, from[k]);
          *to = total;
        } else {
          for (int64_t k = 0; k < length; ++k) to[k] = combine(share.combine, to[k], from[k]);
        }
        from += length;
      };
      plan_.totals[i].for_each_run(first_set_, set_count_, add);
    }
  }

 private:
  void walk_rows(int64_t begin, int64_t end) {
    const int64_t length = tile_.period = plan_.period, row_end = (end - 1) / length + 1;
    for (int64_t row = begin / length; row < row_end; row += kTableSize) {
      const int64_t rows = std::min<int64_t>(kTableSize, row_end - row);
      prepare(row, rows);
      compute(std::max(begin, row * length), std::min(end, (row + rows) * length), row * length);
    }
  }

  void walk_short_period(int64_t begin, int64_t end, int64_t slab_start) {
    // Whole steps per period keep the table's loads aligned.
    const int64_t aligned = std::lcm(plan_.period, kMaxStep);
    tile_.period = aligned <= kTableSize ? aligned : round_up(kMinPeriod, plan_.period);
    prepare(slab_start, tile_.period + kMaxStep);
    compute(begin, end, slab_start);
  }

  // A period longer than the table is cut into strips, each prepared once for all its rows.
  void walk_columns(int64_t begin, int64_t end, int64_t slab_start) {
    const int64_t length = plan_.period, first_row = begin / length * length;
    tile_.period = kTableSize;
    for (int64_t column = 0; column < length; column += kTableSize) {
      const int64_t width = std::min<int64_t>(kTableSize, length - column);
      // A range can start anywhere in a strip, so its last step can end past the strip's last.
      prepare(slab_start + column, width, kMaxStep);
      for (int64_t at = first_row + column; at < end; at += length) {
        compute(std::max(begin, at), std::min(end, at + width), at);
      }
    }
  }

  void walk_without_reuse(int64_t begin, int64_t end) {
    tile_.period = kTableSize;
    for (int64_t at = begin; at < end; at += kTableSize) {
      const int64_t count = std::min<int64_t>(kTableSize, end - at);
      prepare(at, count);
      compute(at, at + count, at);
    }
  }

  void prepare(int64_t first, int64_t count, int64_t overrun = 0) {
    const int64_t padded = round_up(count + overrun, kMaxStep);
    if (shares_) {
      hand_over_totals();
      first_set_ = first;
      set_count_ = count;
      for (float* column : totals_.column) std::fill_n(column, padded + kMaxStep, 0.0f);
    }
    if (!plan_.is_uniform) {
      tile_.general = derive_fields(plan_, data_.parameters, first, count,
                                    plan_.by_row ? count : padded, fields_);
      return;
    }
    for (int i = 0; i < kMaxFields; ++i) fields_.column[i][0] = plan_.fields[i];
    tile_.general = plan_.is_general;
  }

  // Elements `begin` to `end`, where the table starts at element `origin`.
  void compute(int64_t begin, int64_t end, int64_t origin) {
    for (int64_t count; begin < end; begin += count) {
      count = std::min(end - begin, !plan_.inputs_are_dense ? kWindowSize
                                    : shares_               ? kMaxReductionSize
                                                            : INT64_MAX);
      // The kernel's last step must not leave the range, so a ragged end goes through scratch.
      const bool whole_steps =
          !plan_.by_row || (tile_.period % kMaxStep == 0 && (begin - origin) % kMaxStep == 0);
      const int64_t tail = whole_steps ? count % kMaxStep : std::min<int64_t>(count, kMaxStep);
      if (const int64_t body = count - tail; body > 0) {
        for (int i = 0; i < plan_.input_count; ++i) {
          tile_.input[i] = plan_.inputs[i].window(data_.inputs[i], begin, count, windows_[i]);
        }
        call(body, begin - origin, output_at(begin));
      }
      if (tail > 0) compute_in_scratch(begin + count - tail, tail, origin);
    }
  }

  void compute_in_scratch(int64_t first, int64_t count, int64_t origin) {
    alignas(64) int32_t output[2 * kMaxStep];
    for (int i = 0; i < plan_.input_count; ++i) {
      std::memset(windows_[i], 0, sizeof output);
      plan_.inputs[i].gather(data_.inputs[i], first, count, windows_[i]);
      tile_.input[i] = windows_[i];
    }
    call(count, first - origin, output);
    if (data_.output) std::memcpy(output_at(first), output, count * plan_.output_item_size);
  }

  void* output_at(int64_t index) const {
    return data_.output ? static_cast<char*>(data_.output) + index * plan_.output_item_size
                        : nullptr;
  }

  void call(int64_t size, int64_t phase, void* output) {
    tile_.size = size;
    tile_.phase = phase;
    tile_.output = output;
    (plan_.by_row ? plan_.kernel.by_row : plan_.kernel.by_lane)(tile_);
  }

  const Walk& plan_;
  const WalkData& data_;
  const PartialTotal* shares_;
  int64_t first_set_ = 0, set_count_ = 0;  // those in the table
  TotalTable totals_;
  Tile tile_{};
  FieldTable fields_;
  alignas(64) int32_t windows_[kMaxInputs][kWindowSize + 2 * Broadcast::kOverrun];
};

}  // namespace

Walk::Walk(const ElementwiseKernel* chosen, Spec result, Specs input_specs, Tensors given,
           CodeRange codes, Specs total_specs)
    : kernel(*required(chosen)),
      range(checked(codes, result.type)),
      size(result.size()),
      output_item_size(result.item_size()) {
  const Shape shape = result.shape;
  for (const Spec spec : input_specs) require_broadcasts(spec.shape, shape);
  for (const Spec spec : given) require_broadcasts(spec.shape, shape);
  for (const Spec spec : total_specs) require_broadcasts(spec.shape, shape);
  size_t axis = shape.count;
  const auto any_varies = [&](auto specs) {
    return std::any_of(specs.begin(), specs.end(), [&](Spec s) { return s.shape[axis - 1] != 1; });
  };
  // Multiplies the sizes of the next axes, going outwards, while they vary or do not.
  const auto take_axes = [&](bool varying) {
    int64_t product = 1;
    for (; axis > 0; product *= shape[--axis]) {
      if (shape[axis - 1] != 1 && (any_varies(given) || any_varies(total_specs)) != varying) break;
    }
    return product;
  };
  period = take_axes(false);
  by_row = period >= kMinRowLength || axis == 0;
  is_uniform = axis == 0 && given.count > 0 && given[0].data != nullptr;
  const Shape sets = by_row ? shape.first(axis) : shape;
  if (!by_row) {
    period *= take_axes(true);
    slab = period * take_axes(false);
  }
  // These are made in place, since an assignment would copy a kilobyte.
  for (const Tensor& tensor : given) new (&parameters[parameter_count++]) Parameter(tensor, sets);
  Broadcast* total = totals;
  for (const Spec spec : total_specs) new (total++) Broadcast(spec, sets);
  for (const Spec spec : input_specs) {
    inputs_are_dense &= (new (&inputs[input_count++]) Broadcast(spec, shape))->is_dense();
  }
  if (!is_uniform) return;
  FieldTable table;
  for (auto& column : table.column) column[0] = 0;  // A kernel fills only those that it needs.
  is_general = derive_fields(*this, nullptr, 0, 1, 1, table);
  for (int i = 0; i < kMaxFields; ++i) fields[i] = table.column[i][0];
}

void Walk::run(int64_t begin, int64_t end, const WalkData& data) const {
  if (begin == end) return;
  Walker walker(*this, data);
  walker.walk(begin, end);
  walker.hand_over_totals();
}

}  // namespace jq
