#include "runtime/dispatch.h"

#include <algorithm>
#include <stdexcept>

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

// JQ_HAS_<set> is defined where the compiler could build that set.
std::deque<Backend> find_usable() {
  std::deque<Backend> backends;
  const auto add = [&](const char* name, const Kernels& kernels, const ProductKernels& product,
                       std::initializer_list<const char*> needs) -> Backend* {
    const auto& features = cpu_features();
    for (const char* need : needs) {
      if (std::find(features.begin(), features.end(), need) == features.end()) return nullptr;
    }
    return &backends.emplace_front(name, kernels, product);
  };
  add("portable", portable::kKernels, portable::kProductKernels, {});
#if JQ_HAS_avx2
  if (!add("avx2", avx2::kKernels, avx2::kProductKernels, {"avx2", "fma", "f16c"})) return backends;
#endif
#if JQ_HAS_avx_vnni
  add("avx_vnni", avx2::kKernels, avx_vnni::kProductKernels, {"avx_vnni"});
#endif
#if JQ_HAS_avx512
  if (!add("avx512", avx512::kKernels, avx512::kProductKernels,
           {"avx512f", "avx512bw", "avx512dq", "avx512vl"})) {
    return backends;
  }
#endif
#if JQ_HAS_vnni
  add("vnni", avx512::kKernels, vnni::kProductKernels, {"avx512_vnni"});
#endif
#if JQ_HAS_amx
  if (auto* set = add("amx", avx512::kKernels, amx::kProductKernels, {"avx512_vnni", "amx_int8"})) {
    set->thin_product = &vnni::kProductKernels;
    set->min_rows = 5;    // A tile costs the same however few of its 16 rows are filled.
    set->min_depth = 24;  // It also multiplies 64 depths, however many of them are padding.
  }
#endif
#if JQ_HAS_neon
  add("neon", neon::kKernels, neon::kProductKernels, {"neon"});
#endif
#if JQ_HAS_dotprod
  add("dotprod", neon::kKernels, dotprod::kProductKernels, {"dotprod"});
#endif
#if JQ_HAS_i8mm
  if (auto* set = add("i8mm", neon::kKernels, i8mm::kProductKernels, {"dotprod", "i8mm"})) {
    set->thin_product = &dotprod::kProductKernels;
    set->min_rows = 4;  // It takes rows in pairs, and a single pair does not repay their staging.
  }
#endif
  return backends;
}

}  // namespace

std::deque<Backend>& usable_backends() {
  // Never destroyed, since XLA may still be running a call when the process exits.
  static auto* backends = new std::deque<Backend>(find_usable());
  return *backends;
}

const Backend& dispatch(std::string_view name) {
  for (Backend& backend : usable_backends()) {
    if (name == "auto" || name == backend.name) {
      backend.calls.fetch_add(1, std::memory_order_relaxed);
      return backend;
    }
  }
  throw std::invalid_argument("the back end '" + std::string(name) +
                              "' is not usable on this machine; see jaxquant.backends()");
}

}  // namespace jq
