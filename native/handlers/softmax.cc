// The handler of softmax and log-softmax along the last axis.
#include "handlers/registry.h"
#include "runtime/broadcast.h"
#include "runtime/dispatch.h"
#include "runtime/parallel_for.h"

namespace jq {
namespace {

ffi::Error softmax(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                   int32_t qmin, int32_t qmax, bool logarithm, Buffer codes, Buffer tables,
                   Buffer exponent_step, Buffer scale, Buffer zero_point, Result result) {
  return reporting_errors("softmax", [&] {
    const Type output = type_of(*result);
    const SoftmaxKernel kernel =
        dispatch(backend).kernels.softmax(output, parse_rounding(rounding), logarithm);
    require(kernel != nullptr, "no kernel takes these dtypes with this rounding");
    const CodeRange range = code_range(output, qmin, qmax);
    const bool is_signed = is_signed_byte(codes);
    const auto shape = result->dimensions();
    require(codes.dimensions() == shape, "the codes must have the result's shape");
    require_tables(typed(tables, kInt, "the table"), shape);
    if (result->element_count() == 0) return;
    const auto* entries = static_cast<const int32_t*>(tables.untyped_data());
    require(*std::min_element(entries, entries + tables.element_count()) >= 0,
            "an exponential is negative");

    const size_t axes = shape.size() - 1;
    const auto by_row = [&](const Buffer& parameter) {
      require_broadcasts(typed(parameter, kFloat, "a parameter"), shape);
      require(parameter.dimensions().back() == 1, "a parameter varies along the last axis");
      return BroadcastView(parameter, {shape.begin(), axes});
    };
    const BroadcastView views[] = {by_row(exponent_step), by_row(scale), by_row(zero_point)};
    const int64_t size = shape.back(), row_bytes = size * ffi::ByteWidth(result->element_type());
    const int64_t most_rows = tables.element_count() == 256 ? kTableSize : 1;
    advise_huge_pages(*result);
    parallel_for_ranges(
        pool, result->element_count() / size, 4 * size + 64, [&](int64_t row, int64_t end) {
          float parameters[3][kTableSize + BroadcastView::kOverrun];
          for (int64_t rows; row < end; row += rows) {
            rows = std::min(most_rows, end - row);
            for (int i = 0; i < 3; ++i) views[i].gather(row, rows, parameters[i]);
            kernel({static_cast<const uint8_t*>(codes.untyped_data()) + row * size, rows, size,
                    is_signed,
                    reinterpret_cast<const int32_t*>(locate_slice(tables, shape, axes, row)),
                    parameters[0], parameters[1], parameters[2], range,
                    static_cast<uint8_t*>(result->untyped_data()) + row * row_bytes});
          }
        });
  });
}

JQ_REGISTER_TARGET(jaxquant_softmax_v1, softmax,
                   with_buffers<5, 1>(bind_rounding_call().Attr<bool>("logarithm")));

}  // namespace
}  // namespace jq
