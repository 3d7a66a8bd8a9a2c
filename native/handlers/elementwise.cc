// Handlers of the elementwise operators: those of two inputs, and tables.
#include "runtime/elementwise.h"

#include "handlers/registry.h"
#include "runtime/dispatch.h"
#include "runtime/parallel_for.h"

namespace jq {
namespace {

Binary parse_binary(std::string_view name) {
  constexpr std::string_view kNames[] = {"add",     "subtract", "multiply",           "divide",
                                         "minimum", "maximum",  "squared_difference", "prelu"};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  require(found != std::end(kNames), "unknown operation");
  return static_cast<Binary>(found - kNames);
}

ffi::Error binary(ffi::ThreadPool pool, std::string_view backend, std::string_view rounding,
                  int32_t qmin, int32_t qmax, std::string_view operation, Buffer a, Buffer a_scale,
                  Buffer a_zero_point, Buffer b, Buffer b_scale, Buffer b_zero_point, Buffer scale,
                  Buffer zero_point, Buffer factor, Buffer low, Buffer high, Result codes) {
  return reporting_errors("binary", [&] {
    const Type input = type_of(a), output = type_of(*codes);
    run_elementwise(
        pool,
        dispatch(backend).kernels.binary(parse_binary(operation), input, output,
                                         parse_rounding(rounding)),
        {a, typed(b, input, "the second input")},
        {typed(a_scale, kFloat, "a scale"), typed(a_zero_point, kInt, "a zero point"),
         typed(b_scale, kFloat, "a scale"), typed(b_zero_point, kInt, "a zero point"),
         typed(scale, kFloat, "scale"), typed(zero_point, kFloat, "zero_point"),
         typed(factor, kFloat, "factor"), typed(low, kFloat, "low"), typed(high, kFloat, "high")},
        code_range(output, qmin, qmax), *codes);
  });
}

// A table is indexed by the unsigned byte.
ffi::Error look_up(ffi::ThreadPool pool, std::string_view backend, Buffer codes, Buffer tables,
                   Result result) {
  return reporting_errors("look_up", [&] {
    const Kernels& kernels = dispatch(backend).kernels;
    const Shape shape = result->dimensions();
    is_signed_byte(codes), is_signed_byte(typed(tables, type_of(*result), "the table"));
    require_broadcasts(codes, shape);
    require_tables(tables, shape);
    require(codes.dimensions().back() == shape.back(),
            "the codes must have the result's last axis");
    size_t axes = shape.size() - 1;
    int64_t slice_size = shape.back();
    for (; axes > 0 && tables.dimensions()[axes - 1] == 1 &&
           codes.dimensions()[axes - 1] == shape[axes - 1];
         --axes) {
      slice_size *= shape[axes - 1];
    }
    advise_huge_pages(*result);
    parallel_for_ranges(pool, result->element_count(), [&](int64_t begin, int64_t end) {
      for (int64_t count; begin < end; begin += count) {
        const int64_t slice = begin / slice_size, at = begin % slice_size;
        count = std::min(end - begin, slice_size - at);
        kernels.look_up(locate_slice(tables, shape, axes, slice),
                        locate_slice(codes, shape, axes, slice) + at,
                        static_cast<uint8_t*>(result->untyped_data()) + begin, count);
      }
    });
  });
}

JQ_REGISTER_TARGET(jaxquant_binary_v1, binary,
                   with_buffers<11, 1>(bind_rounding_call().Attr<std::string_view>("operation")));
JQ_REGISTER_TARGET(jaxquant_look_up_v1, look_up, with_buffers<2, 1>(bind_call()));

}  // namespace
}  // namespace jq
