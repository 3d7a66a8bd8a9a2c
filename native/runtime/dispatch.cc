#include "runtime/dispatch.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/cpu.h"

namespace jq {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

std::deque<Backend> find_usable() {
  std::deque<Backend> backends;
  const auto add = [&](const Kernels& kernels, std::initializer_list<const char*> needs) {
    const auto& features = cpu_features();
    const auto present = [&](const char* need) {
      return std::find(features.begin(), features.end(), need) != features.end();
    };
    if (std::all_of(needs.begin(), needs.end(), present)) backends.emplace_back(kernels);
  };
#if defined(__x86_64__)
  add(avx512::kKernels, {"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"});
  add(avx2::kKernels, {"avx2", "fma", "f16c"});
#elif defined(__aarch64__)
  add(neon::kKernels, {"neon"});
#endif
  add(portable::kKernels, {});
  return backends;
}

}  // namespace

std::deque<Backend>& usable_backends() {
  // Never destroyed, since XLA may still be running a call when the process exits.
  static auto* backends = new std::deque<Backend>(find_usable());
  return *backends;
}

const Kernels& dispatch(std::string_view name) {
  for (Backend& backend : usable_backends()) {
    if (name == "auto" || name == backend.kernels.name) {
      backend.calls.fetch_add(1, std::memory_order_relaxed);
      return backend.kernels;
    }
  }
  throw std::invalid_argument("the back end '" + std::string(name) +
                              "' is not usable on this machine; see jaxquant.backends()");
}

}  // namespace jq
