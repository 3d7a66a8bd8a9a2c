#include "runtime/elementwise.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/broadcast.h"
#include "runtime/parallel_for.h"
#include "runtime/sizes.h"

namespace jq {
namespace {

// A shorter row wastes so much of a step that spreading its parameters over lanes is faster.
constexpr int64_t kMinRowLength = 8;
// Elements of a broadcast input that are copied at a time.
constexpr int64_t kWindowSize = 2048;
// Elements from which a table of 256 results repays its making.
constexpr size_t kMinTableUse = 2048;

// One call: its operands, and the pattern in which the parameters vary over the flat result.
struct Plan {
  const ElementwiseKernel& kernel;
  CodeRange range;
  std::byte* output;
  size_t output_item_size;
  int input_count = 0, parameter_count = 0;
  BroadcastView inputs[kMaxInputs], parameters[kMaxParameters];
  bool inputs_are_dense = true;

  // By row: each `period` elements share a parameter set. By lane: the sets repeat every `period`
  // elements, within each `slab` of elements.
  bool by_row;
  int64_t period = 1, slab = 1;

  Plan(const ElementwiseKernel& kernel, Buffers input_buffers, Buffers parameter_buffers,
       CodeRange range, const ffi::AnyBuffer& result)
      : kernel(kernel),
        range(range),
        output(static_cast<std::byte*>(result.untyped_data())),
        output_item_size(ffi::ByteWidth(result.element_type())) {
    const auto shape = result.dimensions();
    size_t axis = shape.size();
    // Multiplies the sizes of the next axes, going outwards, while they vary or do not.
    const auto take_axes = [&](bool varying) {
      int64_t size = 1;
      for (; axis > 0; size *= shape[--axis]) {
        const bool varies =
            std::any_of(parameter_buffers.begin(), parameter_buffers.end(),
                        [&](const auto& buffer) { return buffer.dimensions()[axis - 1] != 1; });
        if (shape[axis - 1] != 1 && varies != varying) break;
      }
      return size;
    };
    period = take_axes(false);
    by_row = period >= kMinRowLength || axis == 0;
    const ffi::Span<const int64_t> parameter_shape(shape.begin(), by_row ? axis : shape.size());
    if (!by_row) {
      period *= take_axes(true);
      slab = period * take_axes(false);
    }
    for (const auto& buffer : parameter_buffers) {
      new (&parameters[parameter_count++]) BroadcastView(buffer, parameter_shape);
    }
    for (const auto& buffer : input_buffers) {
      inputs_are_dense &= (new (&inputs[input_count++]) BroadcastView(buffer, shape))->is_dense();
    }
  }
};

// One thread's walk over a range of the result.
class Walker {
 public:
  explicit Walker(const Plan& plan) : plan_(plan) {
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
      prepare(slab_start + column, width);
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

  void prepare(int64_t first, int64_t count) {
    const int64_t padded = round_up(count, kMaxStep);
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
      count = plan_.inputs_are_dense ? end - begin : std::min(kWindowSize, end - begin);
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
  Tile tile_{};
  ParameterTable parameters_;
  FieldTable fields_;
  alignas(64) int32_t windows_[kMaxInputs][kWindowSize + 2 * BroadcastView::kOverrun];
};

}  // namespace

void run_elementwise(ffi::ThreadPool& pool, const ElementwiseKernel* kernel, Buffers inputs,
                     Buffers parameters, CodeRange range, const ffi::AnyBuffer& result) {
  require(kernel != nullptr, "no kernel takes these dtypes with this rounding");
  for (const Buffers& group : {inputs, parameters}) {
    for (const auto& operand : group) require_broadcasts(operand, result);
  }
  const int64_t size = result.element_count();
  if (size == 0) return;
  advise_huge_pages(result);

  const Plan plan(*kernel, inputs, parameters, range, result);
  parallel_for_ranges(pool, size,
                      [&](int64_t begin, int64_t end) { Walker(plan).walk(begin, end); });
}

void run_through_table(ffi::ThreadPool& pool, const Kernels& kernels,
                       const ElementwiseKernel* kernel, const ffi::AnyBuffer& input,
                       Buffers parameters, CodeRange range, const ffi::AnyBuffer& result) {
  const auto is_scalar = [](const ffi::AnyBuffer& buffer) { return buffer.element_count() == 1; };
  const size_t size = result.element_count();
  if (kernel == nullptr || size < kMinTableUse || input.size_bytes() != size ||
      result.size_bytes() != size || input.element_count() != size ||
      !std::all_of(parameters.begin(), parameters.end(), is_scalar)) {
    return run_elementwise(pool, kernel, {input}, parameters, range, result);
  }
  ParameterTable given;
  FieldTable fields;
  auto* column = given.column;
  for (const auto& parameter : parameters) {
    std::fill_n(*column++, kMaxStep, *static_cast<const int32_t*>(parameter.untyped_data()));
  }
  uint8_t codes[256], entries[256];
  std::iota(codes, codes + 256, 0);
  const bool unusual = kernel->prepare(given, kMaxStep, range, fields);
  kernel->by_row({{codes}, entries, 256, &fields, 256, 0, range, unusual});

  advise_huge_pages(result);
  parallel_for_ranges(pool, size, [&](int64_t begin, int64_t end) {
    kernels.look_up(entries, static_cast<const uint8_t*>(input.untyped_data()) + begin,
                    static_cast<uint8_t*>(result.untyped_data()) + begin, end - begin);
  });
}

}  // namespace jq
