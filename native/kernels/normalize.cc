// Layer and RMS normalization. The sums are those of integers, and so have no order.
#include "kernels/float_row.h"

namespace jq::JQ_ISA {

void normalize_row(const FloatRow& row, Type input, Type output, Normalization how) {
  float* __restrict reals = static_cast<float*>(row.scratch);
  const float* __restrict gains = row.vectors[0], * __restrict offsets = row.vectors[1];
  const int64_t size = row.size;
  const int32_t given = row.input_zero_point;
  const int32_t zero_point = given < INT16_MIN    ? INT16_MIN
                             : given > UINT16_MAX ? UINT16_MAX
                                                  : given;
  with_codes(row, input, [&](const auto* codes) JQ_LAMBDA {
    int64_t sum = 0;
    uint64_t squares = 0;
    for (int64_t i = 0; i < size; ++i) {
      const int32_t centred = codes[i] - zero_point;
      sum += centred, squares += static_cast<uint32_t>(centred) * static_cast<uint32_t>(centred);
    }
    const double share = 1.0 / size, mean = how.centres ? sum * share : 0, scale = row.input_scale;
    const double spread = squares * share - mean * mean;
    const double variance = (spread > 0 ? spread : 0) * (scale * scale);
    const double root = __builtin_sqrt(variance + how.inner_epsilon) + how.outer_epsilon;
    const double ratio = root > 0 ? scale / root : 0;
    const float factor = ratio > 0x1p-100 ? ratio : 0, centre = mean;
    for (int64_t i = 0; i < size; ++i) {
      reals[i] =
          (static_cast<float>(codes[i] - zero_point) - centre) * factor * gains[i] + offsets[i];
    }
  });
  __builtin_memset(reals + size, 0, kStep * sizeof *reals);
  store_row(row, output, [&](int64_t at) JQ_LAMBDA { return load(reals + at); });
}

}  // namespace jq::JQ_ISA
