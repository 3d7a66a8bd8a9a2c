// Handlers that measure data: its extent, and quantization with parameters chosen from that.
#include <cstring>
#include <vector>

#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/elementwise.h"
#include "runtime/parallel_for.h"
#include "runtime/reduction.h"
#include "runtime/sizes.h"

namespace jq {
namespace {

void measure(ffi::ThreadPool& pool, const Kernels& kernels, const Buffer& x, const Buffer& above,
             const Buffer& below) {
  run_reduction(pool, kernels.extent(type_of(x)), Combine::kMax, x.dimensions(), {x}, {}, {},
                nullptr, {above, below});
}

ffi::Error extent(ffi::ThreadPool pool, std::string_view backend, Buffer x, Result above,
                  Result below) {
  return reporting_errors("extent", [&] {
    measure(pool, dispatch(backend).kernels, x, typed(*above, kFloat, "a result"),
            typed(*below, kFloat, "a result"));
  });
}

// Elements that are measured and then quantized while they are in the L2 cache.
constexpr int64_t kCachedSize = 1 << 15;

// How many leading slices of `x` have parameters of their own.
int64_t independent_slices(const Buffer& x, const Buffer& scale) {
  int64_t slices = 1;
  const Shape shape = x.dimensions();
  for (size_t axis = 0; axis < shape.size() && scale.dimensions()[axis] == shape[axis]; ++axis) {
    slices *= shape[axis];
  }
  return slices;
}

ffi::Error quantize_dynamic(ffi::ThreadPool pool, std::string_view backend,
                            std::string_view rounding, int32_t qmin, int32_t qmax, bool symmetric,
                            Buffer x, Result codes, Result scale, Result zero_point) {
  return reporting_errors("quantize_dynamic", [&] {
    const Kernels& kernels = dispatch(backend).kernels;
    const CodeRange range = code_range(type_of(*codes), qmin, qmax);
    const auto* quantize = kernels.quantize(type_of(x), type_of(*codes), parse_rounding(rounding));
    const Shape shape = x.dimensions();
    require(codes->dimensions() == shape && scale->dimensions() == zero_point->dimensions(),
            "the results' shapes do not match");
    require_walkable(quantize, shape, {{*scale}});
    // The parameters' buffers hold the extent first. Both hold floats until the last step.
    float* scales = static_cast<float*>(typed(*scale, kFloat, "scale").untyped_data());
    float* zero_points = static_cast<float*>(typed(*zero_point, kInt, "zero_point").untyped_data());
    const auto choose = [&](int64_t begin, int64_t end) {
      kernels.params_for_extent(scales + begin, zero_points + begin, end - begin, range, symmetric);
    };
    const auto finish = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const auto code = static_cast<int32_t>(zero_points[i]);
        std::memcpy(zero_points + i, &code, sizeof code);
      }
    };

    const int64_t size = x.element_count(), sets = scale->element_count();
    const int64_t slices = independent_slices(x, *scale);
    if (size == 0 || size / slices > 4 * kCachedSize) {
      measure(pool, kernels, x, *scale, *zero_point);
      parallel_for_ranges(pool, sets, choose);
      run_elementwise(pool, quantize, {x}, {*scale, *zero_point}, range, *codes);
      return finish(0, sets);
    }
    advise_huge_pages(*codes);
    const Plan measuring(*kernels.extent(type_of(x)), shape, {x}, {}, {}, nullptr,
                         {*scale, *zero_point});
    const Plan quantizing(*quantize, shape, {x}, {*scale, *zero_point}, range, &*codes);
    const int64_t slice_size = size / slices, slice_sets = sets / slices;
    const int64_t step = divide_up(kCachedSize, slice_size);
    parallel_for_ranges(pool, slices, slice_size, [&](int64_t first, int64_t end) {
      std::vector<double> maxima;
      for (; first < end; first += step) {
        const int64_t last = std::min(end, first + step);
        const int64_t set = first * slice_sets, count = (last - first) * slice_sets;
        maxima.assign(2 * count, 0.0);
        const Share shares[] = {{Combine::kMax, set, &maxima[0]},
                                {Combine::kMax, set, &maxima[count]}};
        walk(measuring, first * slice_size, last * slice_size, shares);
        std::copy_n(shares[0].values, count, scales + set);
        std::copy_n(shares[1].values, count, zero_points + set);
        choose(set, set + count);
        walk(quantizing, first * slice_size, last * slice_size);
        finish(set, set + count);
      }
    });
  });
}

JQ_REGISTER_TARGET(jaxquant_extent_v1, extent, with_buffers<1, 2>(bind_call()));
JQ_REGISTER_TARGET(jaxquant_quantize_dynamic_v1, quantize_dynamic,
                   with_buffers<1, 3>(bind_rounding_call().Attr<bool>("symmetric")));

}  // namespace
}  // namespace jq
