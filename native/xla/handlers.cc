// The CPU's handlers. Each prepares its operator from one call, and runs it once.
#include "runtime/huge_pages.h"
#include "xla/call.h"
#include "xla/thread_pool.h"

namespace jq {
namespace {

ffi::Ffi* bind_cpu(const Operator& op) {
  const auto serve = [&op](ffi::ThreadPool& pool, const Attributes& attributes, Tensors operands,
                           Tensors results) {
    const Backend& backend = find_backend(attributes.get<std::string_view>("backend"));
    backend.calls.fetch_add(1, std::memory_order_relaxed);
    if (std::none_of(results.begin(), results.end(), [](Spec s) { return s.size() > 0; })) return;
    if (results[0].data != operands[0].data) advise_huge_pages(results[0]);
    XlaThreads threads(pool);
    Executor executor(&threads);
    op.run_once({op, operands, results, attributes.options_of(op), backend, executor.threads()},
                executor);
  };
  return bind<ffi::ThreadPool>(op, serve);
}

// A handler is a plain function, so each place in the registry has its own.
template <size_t kIndex>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = bind_cpu(operators()[kIndex]);
  return handler->Call(frame);
}

template <size_t... kIndices>
bool list_targets(std::index_sequence<kIndices...>) {
  const std::array handlers = {handle<kIndices>...};
  for (size_t index = 0; index < operators().size(); ++index) {
    if (const Operator& op = operators()[index]; op.uses & Operator::kTarget) {
      targets["cpu"][op.target()] = reinterpret_cast<void*>(handlers.at(index));
    }
  }
  return true;
}

constexpr size_t kMaxOperators = 48;
[[maybe_unused]] const bool kAreListed = list_targets(std::make_index_sequence<kMaxOperators>());

}  // namespace
}  // namespace jq
