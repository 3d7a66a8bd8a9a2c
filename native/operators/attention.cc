#include "operators/attention.h"

namespace jq {
namespace {

VectorFormat format_of(Spec spec, int64_t width, int64_t bits = 0, int64_t block = 0) {
  const int64_t length = spec.shape.back();
  if (bits == 0) {
    require(spec.type >= Type::kFloat16 && length == width,
            "queries, keys, values and results must be floats of matching widths");
  } else {
    require((bits == 4 || bits == 8) && (block == 16 || (block == 32 && width % block == 0)),
            "a cache must have 4 or 8 bits, in blocks of 16 or 32");
    require(spec.type == Type::kUint8 && length == divide_up(width, block) * (2 + block * bits / 8),
            "the bytes of a cache do not fit its width");
  }
  return {spec.type, static_cast<int>(bits),           static_cast<int>(block),
          width,     round_up(width, kVectorMultiple), length * spec.item_size(),
          0};
}

int64_t stride_of(Spec spec, size_t axis) {
  return spec.shape[axis] == 1 ? 0 : Spec{spec.type, spec.shape.after(axis + 1)}.bytes();
}

void reshape(Spec& spec, Shape shape) {
  int64_t rest = spec.size();
  for (const int64_t size : shape) rest = size > 0 && rest % size == 0 ? rest / size : 0;
  require(rest == 1, "a shape does not fit its buffer");
  spec.shape = shape;
}

bool is_same(const Window& a, const Window& b) {
  return a.first == b.first && a.end == b.end && a.mask == b.mask && a.bias == b.bias;
}

}  // namespace

AttentionLayout::AttentionLayout(Tensors operands, Tensors results, Shape numbers, float fill) {
  require(operands.count == kResult && results.count <= 2, "the number of buffers is wrong");
  std::vector<Tensor> buffers(operands.begin(), operands.end());
  buffers.insert(buffers.end(), results.begin(), results.end());
  const Shape shape = results[0].shape;
  constexpr size_t kNumbers = 7;
  if (numbers.count != kNumbers) {
    require(numbers.count == kNumbers + 2 * shape.count,
            "attention takes seven numbers, and perhaps two shapes");
    reshape(buffers[kKey], numbers.after(kNumbers).first(shape.count));
    reshape(buffers[kValue], numbers.after(kNumbers + shape.count));
  }
  const size_t positions = numbers[0], stack = numbers[1], rank = shape.count - 1;
  require(shape.count > 2 && positions < rank && stack < rank && positions != stack &&
              shape[positions] == 1 && shape[stack] == 1,
          "the positions and the stack need two axes, on which the result has size 1");
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Shape own = buffers[i].shape;
    require(own.count == shape.count && buffers[i].size() > 0,
            "a buffer is empty, or its rank differs from the result's");
    for (size_t axis = 0; axis < rank; ++axis) {
      const bool is_free = (i == kKey || i == kValue) && (axis == positions || axis == stack);
      require(is_free || own[axis] == shape[axis] || (own[axis] == 1 && i < kResult),
              "an operand does not broadcast to the result's shape");
    }
    data[i] = static_cast<uint8_t*>(buffers[i].data);
  }

  const Tensor &key = buffers[kKey], &value = buffers[kValue];
  const int64_t width = buffers[kQuery].shape.back(), length = key.shape[positions];
  require(value.shape[positions] == length && length < INT32_MAX - kManyRowsKeys,
          "the keys and the values differ in length, or are too many");
  form = {format_of(buffers[kQuery], width),
          format_of(key, width, numbers[2], numbers[3]),
          format_of(value, shape.back(), numbers[4], numbers[5]),
          format_of(results[0], shape.back()),
          length,
          fill,
          numbers[6] != 0};
  form.key.stride = stride_of(key, positions), form.value.stride = stride_of(value, positions);
  key_stack = {key.shape[stack], {stride_of(key, stack)}};
  value_stack = {value.shape[stack], {stride_of(value, stack)}};

  const auto check = [&](Buffer index, Type type, int64_t size, const char* name) {
    require_type(buffers[index], type, name);
    if (buffers[index].shape.back() == size) return;
    require((index == kMask || index == kBias) && buffers[index].shape.back() == 1,
            "an operand's last axis has the wrong size");
    data[index] = nullptr;
  };
  check(kChoices, kInt, 2, "choices"), check(kFactors, kFloat, 2, "factors");
  check(kBounds, kInt, 2, "bounds"), check(kMask, Type::kUint8, length, "mask");
  check(kBias, kFloat, length, "bias");
  if (results.count > 1) check(kLogTotal, kFloat, 1, "the log total");

  constexpr int64_t kMaxNeighbours = 64;
  head_axes.reserve(rank), row_axes.reserve(rank);
  for (size_t axis = rank; axis-- > 0;) {
    if (shape[axis] == 1) continue;
    Axis own = {shape[axis], {}};
    for (size_t i = 0; i < buffers.size(); ++i) own.strides[i] = stride_of(buffers[i], axis);
    const bool has_heads = own.strides[kKey] || own.strides[kValue] || own.strides[kChoices];
    (has_heads ? head_axes : row_axes).push_back(own);
    (has_heads ? head_count : head_rows) *= own.size;
    if (has_heads && axis > positions && head_count <= kMaxNeighbours) neighbours = head_count;
  }
}

AttentionPlan::Offsets AttentionPlan::offsets_of(const std::vector<Axis>& axes, int64_t index,
                                                 Offsets offsets) {
  for (const Axis& axis : axes) {
    const int64_t place = index % axis.size;
    for (int i = 0; i < kBuffers; ++i) offsets[i] += place * axis.strides[i];
    index /= axis.size;
  }
  return offsets;
}

Head AttentionPlan::describe(int64_t head, int64_t first_row, int64_t count, QueryRow* rows) const {
  const Offsets start = offsets_of(head_axes, head);
  for (int64_t i = 0; i < count; ++i) {
    const Offsets at = offsets_of(row_axes, first_row + i, start);
    const float* factors = locate<float>(kFactors, at);
    const int32_t* bounds = locate<int32_t>(kBounds, at);
    const int32_t end = std::clamp<int32_t>(bounds[1], 0, form.length);
    const Window given = {std::clamp(bounds[0], 0, end), end, locate<uint8_t>(kMask, at),
                          locate<float>(kBias, at)};
    const bool repeats = i > 0 && is_same(given, rows[i - 1].given);
    rows[i] = {locate<void>(kQuery, at),
               locate<void>(kResult, at),
               locate<float>(kLogTotal, at),
               factors[0],
               factors[1],
               given,
               repeats ? rows[i - 1].narrowed : kernels_.narrow(given)};
  }
  const int32_t* choices = locate<int32_t>(kChoices, start);
  const auto offset = [](const Axis& stack, int64_t choice) {
    return std::clamp<int64_t>(choice, 0, stack.size - 1) * stack.strides[0];
  };
  return {locate<uint8_t>(kKey, start) + offset(key_stack, choices[0]),
          locate<uint8_t>(kValue, start) + offset(value_stack, choices[1])};
}

void AttentionPlan::run(Executor& executor) const {
  head_rows <= kMaxFewRows ? run_few_rows(executor) : run_many_rows(executor);
}

// A row's bits do not depend on the other rows of its task, so the tasks may follow the threads.
void AttentionPlan::run_many_rows(Executor& executor) const {
  constexpr int64_t kTasksPerThread = 4, kRowMultiple = 48, kProductsPerCycle = 16;
  Job job;
  job.choose_threads(executor.threads(), 1.0 * head_count * head_rows * form.length *
                                             (form.key.padded + form.value.padded) /
                                             kProductsPerCycle);
  const int64_t parts = std::max(divide_up(head_rows, kMaxManyRows),
                                 divide_up(job.threads * kTasksPerThread, head_count));
  const int64_t step = round_up(divide_up(head_rows, parts), kRowMultiple);
  const int64_t steps = divide_up(head_rows, step);
  job.count = head_count * steps;
  job.reserve(kernels_.many_rows_scratch(form) * sizeof(float));
  job.run(executor, [&](Claims& claims, uint8_t* scratch) {
    claims.for_each([&](int64_t task) {
      QueryRow rows[kMaxManyRows];
      const int64_t first = task % steps * step, count = std::min(step, head_rows - first);
      const Head head = describe(task / steps, first, count, rows);
      kernels_.attend_many(form, head, rows, count, reinterpret_cast<float*>(scratch));
    });
  });
}

// The visible keys of neighbouring heads are cut into chunks by their number alone, and the chunks'
// states are merged in order. So the bits do not depend on the threads.
void AttentionPlan::run_few_rows(Executor& executor) const {
  constexpr int64_t kMaxChunks = 32, kBytesPerCycle = 4;
  struct Chunks {
    int64_t first, end, size, count;
  };
  const int64_t groups = head_count / neighbours, group_rows = neighbours * head_rows;
  const int64_t width = form.key.padded, state_size = kStateHeader + form.value.padded;
  std::vector<Head> heads(head_count);
  std::vector<QueryRow> rows(head_count * head_rows);
  std::vector<Chunks> chunks(groups);
  const std::unique_ptr<float[]> queries(new float[rows.size() * width]);
  parallel_for_ranges(executor, groups, group_rows * width, [&](int64_t group, int64_t end) {
    for (; group < end; ++group) {
      for (int64_t i = group * neighbours; i < (group + 1) * neighbours; ++i)
        heads[i] = describe(i, 0, head_rows, &rows[i * head_rows]);
      Chunks& own = chunks[group] = {form.length, 0, 0, 0};
      for (int64_t i = group * group_rows; i < (group + 1) * group_rows; ++i) {
        kernels_.load_query(form, rows[i], &queries[i * width]);
        if (const Window& seen = rows[i].narrowed; seen.first < seen.end) {
          own.first = std::min<int64_t>(own.first, seen.first);
          own.end = std::max<int64_t>(own.end, seen.end);
        }
      }
      if (own.first >= own.end) continue;
      own.size = round_up(divide_up(own.end - own.first, kMaxChunks), kFewRowsKeys);
      own.count = divide_up(own.end - own.first, own.size);
    }
  });

  int64_t most = 0, keys = 0;
  for (const Chunks& own : chunks) most = std::max(most, own.count), keys += own.count * own.size;
  const int64_t chunk_floats = group_rows * state_size;
  const std::unique_ptr<float[]> states(new float[groups * most * chunk_floats + chunk_floats]);
  Job job = {groups * most};
  job.choose_threads(executor.threads(), 1.0 * keys * neighbours * (width + form.value.padded) *
                                             sizeof(float) / kBytesPerCycle);
  job.reserve(kernels_.few_rows_scratch(form, group_rows) * sizeof(float));
  job.run(executor, [&](Claims& claims, uint8_t* scratch) {
    claims.for_each([&](int64_t task) {
      const int64_t group = task / most;
      const Chunks& own = chunks[group];
      if (task % most >= own.count) return;
      const int64_t first = own.first + task % most * own.size;
      kernels_.attend_few(form,
                          {&heads[group * neighbours], &rows[group * group_rows],
                           &queries[group * group_rows * width], static_cast<int>(neighbours),
                           static_cast<int>(head_rows), first, std::min(own.end, first + own.size),
                           &states[task * chunk_floats]},
                          reinterpret_cast<float*>(scratch));
    });
  });

  job.count = rows.size();
  job.choose_threads(job.threads, 1.0 * job.count * most * state_size);
  job.run(executor, [&](Claims& claims, uint8_t* scratch) {
    claims.for_each([&](int64_t row) {
      const int64_t group = row / group_rows;
      const float* own = &states[group * most * chunk_floats + row % group_rows * state_size];
      kernels_.merge(form, heads[row / head_rows], rows[row], own, chunks[group].count,
                     chunk_floats, reinterpret_cast<float*>(scratch));
    });
  });
}

}  // namespace jq
