#include "runtime/dispatch.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/cpu.h"

namespace jq {

// clang-format off
namespace amx { extern const ProductKernels kProductKernels; }
namespace vnni { extern const ProductKernels kProductKernels; }
namespace avx512 { extern const ProductKernels kProductKernels; extern const Kernels kKernels; }
namespace avx_vnni { extern const ProductKernels kProductKernels; }
namespace avx2 { extern const ProductKernels kProductKernels; extern const Kernels kKernels; }
namespace i8mm { extern const ProductKernels kProductKernels; }
namespace dotprod { extern const ProductKernels kProductKernels; }
namespace neon { extern const ProductKernels kProductKernels; extern const Kernels kKernels; }
namespace portable { extern const ProductKernels kProductKernels; extern const Kernels kKernels; }
// clang-format on

namespace {

Backend plain(const char* name, const Kernels& kernels, const ProductKernels& product) {
  return {name, kernels, product, product, 0, 0};
}

// JQ_HAS_<set> is defined where the compiler could build that set.
std::deque<CountedBackend> find_usable() {
  std::deque<CountedBackend> backends;
  const auto add = [&](const Backend& backend, std::initializer_list<const char*> needs) {
    const auto& features = cpu_features();
    const auto present = [&](const char* need) {
      return std::find(features.begin(), features.end(), need) != features.end();
    };
    const bool usable = std::all_of(needs.begin(), needs.end(), present);
    if (usable) backends.emplace_front(backend);
    return usable;
  };
  add(plain("portable", portable::kKernels, portable::kProductKernels), {});
#if JQ_HAS_avx2
  if (!add(plain("avx2", avx2::kKernels, avx2::kProductKernels), {"avx2", "fma", "f16c"})) {
    return backends;
  }
#endif
#if JQ_HAS_avx_vnni
  add(plain("avx_vnni", avx2::kKernels, avx_vnni::kProductKernels), {"avx_vnni"});
#endif
#if JQ_HAS_avx512
  if (!add(plain("avx512", avx512::kKernels, avx512::kProductKernels),
           {"avx512f", "avx512bw", "avx512dq", "avx512vl"})) {
    return backends;
  }
#endif
#if JQ_HAS_vnni
  add(plain("vnni", avx512::kKernels, vnni::kProductKernels), {"avx512_vnni"});
#endif
#if JQ_HAS_amx
  add({"amx", avx512::kKernels, amx::kProductKernels, vnni::kProductKernels, 5, 24},
      {"avx512_vnni", "amx_int8"});
#endif
#if JQ_HAS_neon
  add(plain("neon", neon::kKernels, neon::kProductKernels), {"neon"});
#endif
#if JQ_HAS_dotprod
  add(plain("dotprod", neon::kKernels, dotprod::kProductKernels), {"dotprod"});
#endif
#if JQ_HAS_i8mm
  add({"i8mm", neon::kKernels, i8mm::kProductKernels, dotprod::kProductKernels, 4, 0},
      {"dotprod", "i8mm"});
#endif
  return backends;
}

}  // namespace

std::deque<CountedBackend>& usable_backends() {
  // Never destroyed, since XLA may still be running a call when the process exits.
  static auto* backends = new std::deque<CountedBackend>(find_usable());
  return *backends;
}

const Backend& dispatch(std::string_view name) {
  for (CountedBackend& backend : usable_backends()) {
    if (name == "auto" || name == backend.name) {
      backend.calls.fetch_add(1, std::memory_order_relaxed);
      return backend;
    }
  }
  throw std::invalid_argument("the back end '" + std::string(name) +
                              "' is not usable on this machine; see jaxquant.backends()");
}

}  // namespace jq
