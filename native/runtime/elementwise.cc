#include "runtime/elementwise.h"

#include <algorithm>
#include <numeric>

#include "runtime/parallel_for.h"

namespace jq {

// Elements from which a table of 256 results repays its making.
constexpr size_t kMinTableUse = 2048;

void run_elementwise(ffi::ThreadPool& pool, const ElementwiseKernel* kernel, Buffers inputs,
                     Buffers parameters, CodeRange range, const ffi::AnyBuffer& result) {
  require_walkable(kernel, result.dimensions(), {inputs, parameters});
  const int64_t size = result.element_count();
  if (size == 0) return;
  advise_huge_pages(result);

  const Plan plan(*kernel, result.dimensions(), inputs, parameters, range, &result);
  parallel_for_ranges(pool, size, [&](int64_t begin, int64_t end) { walk(plan, begin, end); });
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
  kernel->by_row({{codes}, entries, 256, &fields, 256, 0, range, unusual, nullptr});

  advise_huge_pages(result);
  parallel_for_ranges(pool, size, [&](int64_t begin, int64_t end) {
    kernels.look_up(entries, static_cast<const uint8_t*>(input.untyped_data()) + begin,
                    static_cast<uint8_t*>(result.untyped_data()) + begin, end - begin);
  });
}

}  // namespace jq
