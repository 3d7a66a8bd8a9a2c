// The limit: a custom call that only moves bytes, on the library's own threads and pages.
#include "runtime/huge_pages.h"
#include "xla/call.h"
#include "xla/thread_pool.h"

namespace {

namespace ffi = xla::ffi;

template <class In, class Out>
void move(const void* input, void* output, int64_t begin, int64_t end) {
  const In* __restrict from = static_cast<const In*>(input);
  Out* __restrict to = static_cast<Out*>(output);
  for (int64_t i = begin; i < end; ++i) to[i] = static_cast<Out>(from[i]);
}

ffi::Error run(ffi::ThreadPool pool, ffi::AnyBuffer input, ffi::Result<ffi::AnyBuffer> output) {
  const int64_t size = input.element_count();
  const auto kernel = input.size_bytes() > output->size_bytes()   ? move<int32_t, int8_t>
                      : input.size_bytes() < output->size_bytes() ? move<int8_t, int32_t>
                                                                  : move<int8_t, int8_t>;
  jq::advise_huge_pages(jq::as_tensor(*output));
  jq::XlaThreads threads(pool);
  jq::Executor executor(&threads);
  jq::parallel_for_ranges(executor, size, [&](int64_t begin, int64_t end) {
    kernel(input.untyped_data(), output->untyped_data(), begin, end);
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    limit, run,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
