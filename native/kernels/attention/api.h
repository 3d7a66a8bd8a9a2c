// What the kernels of attention offer. Data only, as in kernels/api.h.
//
// A key's score is `scale * (query . key)`, or `cap * tanh` of that, plus a bias. A hidden key's
// score is `fill`. The result is the mean of the values, weighted by the softmax of the scores.
#pragma once

#include "kernels/api.h"

namespace jq {

// How vectors of queries, keys, values or results are stored.
struct VectorFormat {
  Type type;  // A quantized cache, which docs/storage.md defines, has uint8.
  int bits, block;
  int64_t width;
  int64_t padded;         // It is the width in scratch memory: a multiple of kVectorMultiple.
  int64_t bytes, stride;  // The second is from one key or value to the next.
};
constexpr int kVectorMultiple = 16;

struct AttentionForm {
  VectorFormat query, key, value, result;
  int64_t length;  // It counts the keys.
  float fill;
  bool has_cap;
};

// The keys and the values of one head.
struct Head {
  const uint8_t *keys, *values;
};

// The keys that can have any weight in a row lie from `first` to `end`. Between those, a null mask
// hides none, and a null bias is zero.
struct Window {
  int32_t first, end;
  const uint8_t* mask;
  const float* bias;
};

struct QueryRow {
  const void* query;
  void* result;
  float* log_total;  // It gets the logarithm of the softmax's denominator.
  float scale, cap;
  Window given, narrowed;
};

// The running softmax of a row lies as its greatest score, its total weight, and from kStateHeader
// on the weighted sum of its values.
constexpr int kStateHeader = 16;

// Few rows of some heads, with a range of their keys. Each head has as many rows.
struct FewRows {
  const Head* heads;
  const QueryRow* rows;
  const float* queries;  // They come from `load_query`.
  int head_count, row_count;
  int64_t first, end;
  float* states;
};

constexpr int kMaxFewRows = 8, kMaxManyRows = 192;
// The kernels take so many keys in a step.
constexpr int kFewRowsKeys = 32, kManyRowsKeys = 64;

struct AttentionKernels {
  Window (*narrow)(Window);

  void (*load_query)(const AttentionForm&, const QueryRow&, float* to);
  int64_t (*few_rows_scratch)(const AttentionForm&, int64_t rows_of_all_heads);
  void (*attend_few)(const AttentionForm&, const FewRows&, float* scratch);
  // Merges a row's states, which lie `stride` floats apart, and writes its results.
  void (*merge)(const AttentionForm&, Head, const QueryRow&, const float* states, int64_t count,
                int64_t stride, float* scratch);

  // Both kinds of scratch memory are counted in floats.
  int64_t (*many_rows_scratch)(const AttentionForm&);
  void (*attend_many)(const AttentionForm&, Head, const QueryRow*, int count, float* scratch);
};

}  // namespace jq
