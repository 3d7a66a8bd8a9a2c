#include "runtime/walk.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/sizes.h"

namespace jq {
namespace {

// A shorter row wastes so much of a step that spreading its parameters over lanes is faster.
constexpr int64_t kMinRowLength = 8;
// Elements of a broadcast input that are copied at a time.
constexpr int64_t kWindowSize = 2048;
// Elements that a reduction's kernel takes at a time, which bounds the error of its float32 sums.
constexpr int64_t kMaxReductionSize = 8192;

// One thread's walk over a range of the result.
class Walker {
 public:
  Walker(const Plan& plan, const Share* shares) : plan_(plan), shares_(shares) {
    tile_.totals = &totals_;
    tile_.fields = &fields_;
    tile_.range = plan.range;
  }

  void walk(int64_t begin, int64_t end) {
    if (plan_.by_row) return walk_rows(begin, end);
    if (plan_.slab <= 2 * kTableSize) return walk_without_reuse(begin, end);
    for (int64_t stop; begin < end; begin = stop) {
      const int64_t slab_start = begin / plan_.slab * plan_.slab;
      stop = std::min(end, slab_start + plan_.slab);
      if (plan_.period <= kTableSize) {
        walk_short_period(begin, stop, slab_start);
      } else if (stop - begin >= 2 * plan_.period) {
        walk_columns(begin, stop, slab_start);
      } else {
        walk_without_reuse(begin, stop);
      }
    }
  }

  // Adds the table's totals to the shares.
  void hand_over_totals() {
    for (int i = 0; shares_ && i < 2; ++i) {
      const Share share = shares_[i];
      const float* from = totals_.column[i];
      plan_.totals[i].for_each_run(first_set_, set_count_,
                                   [&](int64_t offset, int64_t length, bool is_repeated) {
                                     double* to = share.values + (offset - share.first);
                                     if (is_repeated) {
                                       double total = *to;
                                       for (int64_t k = 0; k < length; ++k)
                                         total = combine(share.combine, total, from[k]);
                                       *to = total;
                                     } else {
                                       for (int64_t k = 0; k < length; ++k)
                                         to[k] = combine(share.combine, to[k], from[k]);
                                     }
                                     from += length;
                                   });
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
    tile_.period = aligned <= kTableSize ? aligned : round_up(kTableSize / 4, plan_.period);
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
    for (int i = 0; i < plan_.parameter_count; ++i) {
      int32_t* column = parameters_.column[i];
      plan_.parameters[i].gather(first, count, column);
      std::fill(column + count, column + padded, int32_t{column[0]});
    }
    tile_.unusual = plan_.kernel.prepare(parameters_, padded, plan_.range, fields_);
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
          tile_.input[i] = plan_.inputs[i].window(begin, count, windows_[i]);
        }
        call(body, begin - origin, plan_.output + begin * plan_.output_item_size);
      }
      if (tail > 0) compute_in_scratch(begin + count - tail, tail, origin);
    }
  }

  void compute_in_scratch(int64_t first, int64_t count, int64_t origin) {
    alignas(64) int32_t output[2 * kMaxStep];
    for (int i = 0; i < plan_.input_count; ++i) {
      std::memset(windows_[i], 0, sizeof output);
      plan_.inputs[i].gather(first, count, windows_[i]);
      tile_.input[i] = windows_[i];
    }
    call(count, first - origin, output);
    if (!plan_.output) return;
    std::memcpy(plan_.output + first * plan_.output_item_size, output,
                count * plan_.output_item_size);
  }

  void call(int64_t size, int64_t phase, void* output) {
    tile_.size = size;
    tile_.phase = phase;
    tile_.output = output;
    (plan_.by_row ? plan_.kernel.by_row : plan_.kernel.by_lane)(tile_);
  }

  const Plan& plan_;
  const Share* shares_;
  int64_t first_set_ = 0, set_count_ = 0;  // those in the table
  TotalTable totals_;
  Tile tile_{};
  ParameterTable parameters_;
  FieldTable fields_;
  alignas(64) int32_t windows_[kMaxInputs][kWindowSize + 2 * BroadcastView::kOverrun];
};

}  // namespace

Plan::Plan(const ElementwiseKernel& kernel, Shape shape, Buffers input_buffers,
           Buffers parameter_buffers, CodeRange range, const ffi::AnyBuffer* output_buffer,
           Buffers total_buffers)
    : kernel(kernel), range(range) {
  if (output_buffer) {
    output = static_cast<std::byte*>(output_buffer->untyped_data());
    output_item_size = ffi::ByteWidth(output_buffer->element_type());
  }
  size_t axis = shape.size();
  const auto any_varies = [&](Buffers buffers) {
    return std::any_of(buffers.begin(), buffers.end(),
                       [&](const auto& buffer) { return buffer.dimensions()[axis - 1] != 1; });
  };
  // Multiplies the sizes of the next axes, going outwards, while they vary or do not.
  const auto take_axes = [&](bool varying) {
    int64_t size = 1;
    for (; axis > 0; size *= shape[--axis]) {
      const bool varies = any_varies(parameter_buffers) || any_varies(total_buffers);
      if (shape[axis - 1] != 1 && varies != varying) break;
    }
    return size;
  };
  period = take_axes(false);
  by_row = period >= kMinRowLength || axis == 0;
  const Shape parameter_shape(shape.begin(), by_row ? axis : shape.size());
  if (!by_row) {
    period *= take_axes(true);
    slab = period * take_axes(false);
  }
  for (const auto& buffer : parameter_buffers) {
    new (&parameters[parameter_count++]) BroadcastView(buffer, parameter_shape);
  }
  BroadcastView* total = totals;
  for (const auto& buffer : total_buffers) new (total++) BroadcastView(buffer, parameter_shape);
  for (const auto& buffer : input_buffers) {
    inputs_are_dense &= (new (&inputs[input_count++]) BroadcastView(buffer, shape))->is_dense();
  }
}

void walk(const Plan& plan, int64_t begin, int64_t end, const Share* shares) {
  Walker walker(plan, shares);
  walker.walk(begin, end);
  walker.hand_over_totals();
}

void require_walkable(const ElementwiseKernel* kernel, Shape shape,
                      std::initializer_list<Buffers> operands) {
  require(kernel != nullptr, "no kernel takes these dtypes with this rounding");
  for (const Buffers& group : operands) {
    for (const auto& operand : group) require_broadcasts(operand, shape);
  }
}

}  // namespace jq
