// Softmax from a table of integer exponentials, whose sum is exact and so has no order.
#include "kernels/elementwise.h"
#include "kernels/panel.h"
#include "kernels/rescale.h"
#include "kernels/select.h"

namespace jq::JQ_ISA {
namespace {

// Elements whose table entries are kept. A longer row looks them up twice.
constexpr int kKeptSize = 4096;

// Each kind of result has the part of an entry that it sums, and a map from entries to codes.
template <Rounding kRounding>
struct Probability {
  static constexpr bool kReadsCodes = false;
  F32 reciprocal;
  Quantizer<kRounding> quantize;

  static JQ_INLINE uint32_t summand(uint32_t entry) { return entry; }
  JQ_INLINE void start_row(uint64_t sum, int32_t, float) {
    reciprocal = splat(static_cast<float>(1.0 / sum));
  }
  JQ_INLINE I32 operator()(I32 entry, Mode mode) const {
    return quantize(to_float(entry) * reciprocal, mode);
  }
};

template <Rounding kRounding>
struct LogProbability {
  static constexpr bool kReadsCodes = true;
  I32 greatest;
  F32 step, log_sum;
  Quantizer<kRounding> quantize;

  static JQ_INLINE uint32_t summand(uint32_t entry) { return entry; }
  JQ_INLINE void start_row(uint64_t sum, int32_t code, float exponent_step) {
    greatest = splat(code);
    step = splat(exponent_step);
    log_sum = splat(static_cast<float>(__builtin_log(sum * 0x1p-30)));
  }
  JQ_INLINE I32 operator()(I32 code, Mode mode) const {
    return quantize(to_float(code - greatest) * step - log_sum, mode);
  }
};

// See jaxquant/ops/_shared/fixed_point.py.
struct FixedPointProbability {
  static constexpr bool kReadsCodes = false;
  I32 reciprocal, shift;
  Quantizer<Rounding::kHalfAway> quantize;  // only for its zero point

  static JQ_INLINE uint32_t summand(uint32_t entry) { return (entry + (1 << 11)) >> 12; }
  JQ_INLINE void start_row(uint64_t sum, int32_t, float) {
    const auto multiply = [](int64_t a, int64_t b) JQ_LAMBDA { return (a * b + (1 << 30)) >> 31; };
    const int zeros = __builtin_clzll(sum | 1 << 19);
    const int64_t half_denominator = (sum | uint64_t{1} << (63 - zeros)) << zeros >> 33;
    int64_t x = 1515870810 + multiply(half_denominator, -1010580540);
    for (int i = 0; i < 3; ++i) x += 4 * multiply(x, (1 << 29) - multiply(half_denominator, x));
    reciprocal = splat(static_cast<int32_t>(2 * x < INT32_MAX ? 2 * x : INT32_MAX));
    shift = splat(66 - zeros < 31 ? 66 - zeros : 31);
  }
  JQ_INLINE I32 operator()(I32 entry, Mode mode) const {
    const I32 product = doubling_high_multiply<true>(entry, reciprocal);
    return min(halve_rounding_up(product >> shift) + quantize.zero_point, splat(mode.range.max));
  }
};

template <class Code>
JQ_INLINE void look_up_entries(const int32_t* table, const Code* codes, int count,
                               int32_t* __restrict to) {
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) {
    int64_t code = codes[i];
    __asm__("" : "+r"(code));  // emulated vector gathers are slower than this loop
    to[i] = table[code];
  }
}

template <class Op, class Code, class Out>
JQ_INLINE void normalize(const SoftmaxRows& rows) {
  alignas(64) int32_t kept[kKeptSize + kStep];
  const int64_t size = rows.size;
  Op op;
  bool general = false;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const Code* codes = reinterpret_cast<const Code*>(rows.codes) + row * size;
    Out* output = static_cast<Out*>(rows.output) + row * size;
    if (row == 0 || rows.scale[row] != rows.scale[row - 1] ||
        rows.zero_point[row] != rows.zero_point[row - 1]) {
      op.quantize =
          op.quantize.make(splat(rows.scale[row]), splat(rows.zero_point[row]), rows.range);
      general = any(op.quantize.needs_general());
    }
    Code greatest = codes[0];
    for (int64_t i = 0; i < size; ++i) greatest = codes[i] > greatest ? codes[i] : greatest;
    const int32_t* table = rows.table + (255 - greatest);
    uint64_t sum = 0;
    for (int64_t first = 0; first < size; first += kKeptSize) {
      const int count = size - first < kKeptSize ? size - first : kKeptSize;
      look_up_entries(table, codes + first, count, kept);
      for (int i = 0; i < count; ++i) sum += Op::summand(kept[i]);
    }
    op.start_row(sum, greatest, rows.exponent_step[row]);
    for (int64_t first = 0; first < size; first += kKeptSize) {
      const int count = size - first < kKeptSize ? size - first : kKeptSize;
      if constexpr (Op::kReadsCodes) {
        for (int i = 0; i < count; ++i) kept[i] = codes[first + i];
      } else if (size > kKeptSize) {
        look_up_entries(table, codes + first, count, kept);
      }
      __builtin_memset(kept + count, 0, kStep * sizeof *kept);
      for (int at = 0; at < count; at += kStep) {
        I32 step[kUnroll];
        load_step(kept + at, step);
        JQ_UNROLL
        for (I32& lanes : step) lanes = op(lanes, {rows.range, general});
        store_within(output + first + at, step, count - at);
      }
    }
  }
}

template <class Op, class Out>
void softmax(const SoftmaxRows& shared) {
  const SoftmaxRows rows = shared;  // a copy, which stores of bytes cannot alias
  rows.is_signed ? normalize<Op, int8_t, Out>(rows) : normalize<Op, uint8_t, Out>(rows);
}

}  // namespace

SoftmaxKernel select_softmax(Type output, Rounding rounding, bool logarithm) {
  return with_output_code(output, [=](auto out) -> SoftmaxKernel {
    using Out = decltype(out);
    if (rounding == Rounding::kDouble && !logarithm) return softmax<FixedPointProbability, Out>;
    return with_float_rounding(rounding, [=](auto mode) -> SoftmaxKernel {
      if (logarithm) return softmax<LogProbability<decltype(mode)::value>, Out>;
      return softmax<Probability<decltype(mode)::value>, Out>;
    });
  });
}

}  // namespace jq::JQ_ISA
