// What the kernels of attention share.
#pragma once

#include "kernels/attention/api.h"
#include "kernels/float_math.h"
#include "lanes.h"

namespace jq::JQ_ISA {

// The greatest score starts here, so that a score of minus infinity has no weight.
constexpr float kLowest = -__FLT_MAX__;

template <class T>
JQ_INLINE T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
JQ_INLINE T greatest(T a, T b) {
  return a > b ? a : b;
}

JQ_INLINE void fill_floats(float* to, int64_t count, float value) {
  for (int64_t at = 0; at < count; at += kLanes) store_as(to + at, splat(value));
}

// Adds what `load_addends` gave to scores. Even the NaN of a hidden key has no weight then.
JQ_INLINE F32 with_addends(F32 scores, F32 addends) {
  return addends == -kInfinity ? addends : scores + addends;
}

// Decodes `count` vectors into floats, which lie `stride` apart and are padded with zeros.
void load_vectors(const VectorFormat&, const uint8_t* from, int64_t count, float* to,
                  int64_t stride);
// Gives the bias of `count` keys from `first` on, or minus infinity for those that are hidden.
// Returns whether any is visible.
bool load_addends(const Window&, int64_t first, int count, float* to);

// Takes running softmaxes to results.
class RowFinisher {
 public:
  static JQ_INLINE int64_t scratch_floats(const AttentionForm& form) {
    return 2 * form.value.padded;
  }
  JQ_INLINE RowFinisher(const AttentionForm& form, Head head, float* scratch)
      : form_(form), head_(head), hidden_sum_(scratch), value_(scratch + form.value.padded) {}

  // It overwrites the weighted sum.
  void finish(const QueryRow&, float greatest_score, float total, float* weighted_sum);

 private:
  void sum_hidden_values(const Window&);

  const AttentionForm& form_;
  const Head head_;
  float *const hidden_sum_, *const value_;
  int64_t hidden_count_ = 0;
};

// What kernels.cc gathers.
Window narrow(Window);
void load_query(const AttentionForm&, const QueryRow&, float* to);
int64_t few_rows_scratch(const AttentionForm&, int64_t rows);
void attend_few(const AttentionForm&, const FewRows&, float* scratch);
void merge(const AttentionForm&, Head, const QueryRow&, const float* states, int64_t count,
           int64_t stride, float* scratch);
int64_t many_rows_scratch(const AttentionForm&);
void attend_many(const AttentionForm&, Head, const QueryRow*, int count, float* scratch);

}  // namespace jq::JQ_ISA
