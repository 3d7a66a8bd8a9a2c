// Attention for a few rows, which waits for memory. The keys of all its heads are read as one
// stream, and then the values. A vector's lanes lie along the width.
#include "kernels/attention/base.h"

namespace jq::JQ_ISA {
namespace {

constexpr int kGroup = kLanes > 8 ? kLanes : 8;  // So many keys or values are read at a time.
constexpr int kBytesAhead = 8192;

// Prefetches the keys or the values of all heads in their order, a few lines at a time.
struct Stream {
  const uint8_t* start;
  int64_t offset, step;

  // It advances by a group while each of the rows takes its steps along the width.
  JQ_INLINE Stream(const VectorFormat& format, const uint8_t* from, int64_t rows_of_head)
      : start(from),
        offset(kBytesAhead),
        step((kGroup * kLanes * format.bytes - 1) / (rows_of_head * format.padded) + 1) {}
  JQ_INLINE void advance() {
    for (int64_t line = 0; line < step; line += 64) prefetch(start, offset + line);
    offset += step;
  }
};

struct Group {
  const float* floats;
  int64_t stride;
};

// Gives `count` vectors as a whole group of floats: in place if they are that, or else in scratch.
JQ_INLINE Group load_group(const VectorFormat& format, const uint8_t* from, int64_t count,
                           float* scratch) {
  if (format.type == Type::kFloat32 && format.width == format.padded && count >= kGroup)
    return {reinterpret_cast<const float*>(from), format.stride / 4};
  count = least<int64_t>(count, kGroup);
  load_vectors(format, from, count, scratch, format.padded);
  fill_floats(scratch + count * format.padded, (kGroup - count) * format.padded, 0);
  return {scratch, format.padded};
}

JQ_INLINE void score_group(const float* query, Group keys, int64_t width, float* scores,
                           Stream& stream) {
  F32 sums[kGroup] = {};
  JQ_ROLLED
  for (int64_t at = 0; at < width; at += kLanes) {
    stream.advance();
    const F32 part = load(query + at);
    JQ_UNROLL
    for (int i = 0; i < kGroup; ++i)
      sums[i] = fused(part, load(keys.floats + i * keys.stride + at), sums[i]);
  }
  JQ_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) store_as(scores + i, sum_each(sums + i));
}

JQ_INLINE void add_group(const float* weights, Group values, int64_t width, float* sum,
                         Stream& stream) {
  F32 factors[kGroup];
  JQ_UNROLL
  for (int i = 0; i < kGroup; ++i) factors[i] = splat(weights[i]);
  JQ_ROLLED
  for (int64_t at = 0; at < width; at += kLanes) {
    stream.advance();
    F32 halves[2] = {load(sum + at), splat(0.0f)};
    JQ_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      halves[i % 2] =
          fused(factors[i], load(values.floats + i * values.stride + at), halves[i % 2]);
    }
    store_as(sum + at, halves[0] + halves[1]);
  }
}

// Turns a row's scores into weights, and brings its state to their greatest.
JQ_INLINE void weigh(const AttentionForm& form, float cap, const float* addends, float* scores,
                     float* state) {
  constexpr int kVectors = kFewRowsKeys / kLanes;
  F32 own[kVectors], lanes = splat(state[0]), total = splat(0.0f);
  for (int i = 0; i < kVectors; ++i) {
    const F32 score = load(scores + i * kLanes);
    own[i] = with_addends(form.has_cap ? cap * hyperbolic_tangent(score) : score,
                          load(addends + i * kLanes));
    lanes = max(lanes, own[i]);
  }
  const float top = greatest_lane(lanes);
  for (int i = 0; i < kVectors; ++i) {
    const F32 weights = exp_of_negative(own[i] - top);
    store_as(scores + i * kLanes, weights), total += weights;
  }
  if (top != state[0]) {
    const F32 factor = exp_of_negative(splat(state[0] - top));
    float* sum = state + kStateHeader;
    for (int64_t at = 0; at < form.value.padded; at += kLanes)
      store_as(sum + at, load(sum + at) * factor);
    state[0] = top, state[1] *= first_lane(factor);
  }
  state[1] += sum_of_lanes(total);
}

}  // namespace

int64_t few_rows_scratch(const AttentionForm& form, int64_t rows) {
  return 2 * rows * kFewRowsKeys + kGroup * greatest(form.key.padded, form.value.padded);
}

void attend_few(const AttentionForm& given, const FewRows& task, float* scratch) {
  const AttentionForm form = given;
  const int64_t heads = task.head_count, per_head = task.row_count, rows = heads * per_head;
  const int64_t state_size = kStateHeader + form.value.padded;
  float *const scores = scratch, *const addends = scores + rows * kFewRowsKeys;
  float* const staged = addends + rows * kFewRowsKeys;
  for (int line = 0; line < kBytesAhead; line += 64) {
    prefetch(task.heads->keys, task.first * form.key.stride + line);
    prefetch<kToL2>(task.heads->values, task.first * form.value.stride + line);
  }
  fill_floats(scores, rows * kFewRowsKeys, 0);
  fill_floats(task.states, rows * state_size, 0);
  for (int64_t row = 0; row < rows; ++row) task.states[row * state_size] = kLowest;

  for (int64_t first = task.first; first < task.end; first += kFewRowsKeys) {
    const int64_t count = least<int64_t>(kFewRowsKeys, task.end - first);
    bool sees_any = false;
    for (int64_t row = 0; row < rows; ++row) {
      sees_any |=
          load_addends(task.rows[row].narrowed, first, kFewRowsKeys, addends + row * kFewRowsKeys);
    }
    if (!sees_any) continue;
    Stream of_keys(form.key, task.heads->keys + first * form.key.stride, per_head);
    Stream of_values(form.value, task.heads->values + first * form.value.stride, per_head);
    for (int64_t at = 0; at < count; at += kGroup) {
      for (int64_t head = 0; head < heads; ++head) {
        const uint8_t* from = task.heads[head].keys + (first + at) * form.key.stride;
        const Group keys = load_group(form.key, from, count - at, staged);
        for (int64_t row = head * per_head; row < (head + 1) * per_head; ++row) {
          score_group(task.queries + row * form.key.padded, keys, form.key.padded,
                      scores + row * kFewRowsKeys + at, of_keys);
        }
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      weigh(form, task.rows[row].cap, addends + row * kFewRowsKeys, scores + row * kFewRowsKeys,
            task.states + row * state_size);
    }
    for (int64_t at = 0; at < count; at += kGroup) {
      for (int64_t head = 0; head < heads; ++head) {
        const uint8_t* from = task.heads[head].values + (first + at) * form.value.stride;
        const Group values = load_group(form.value, from, count - at, staged);
        for (int64_t row = head * per_head; row < (head + 1) * per_head; ++row) {
          add_group(scores + row * kFewRowsKeys + at, values, form.value.padded,
                    task.states + row * state_size + kStateHeader, of_values);
        }
      }
    }
  }
}

void merge(const AttentionForm& form, Head head, const QueryRow& row, const float* states,
           int64_t count, int64_t stride, float* scratch) {
  float top = kLowest, total = 0;
  for (int64_t i = 0; i < count; ++i) top = greatest(top, states[i * stride]);
  fill_floats(scratch, form.value.padded, 0);
  for (int64_t i = 0; i < count; ++i) {
    const float* state = states + i * stride;
    const F32 factor = exp_of_negative(splat(state[0] - top));
    total += state[1] * first_lane(factor);
    for (int64_t at = 0; at < form.value.padded; at += kLanes)
      store_as(scratch + at, fused(load(state + kStateHeader + at), factor, load(scratch + at)));
  }
  RowFinisher(form, head, scratch + form.value.padded).finish(row, top, total, scratch);
}

}  // namespace jq::JQ_ISA
