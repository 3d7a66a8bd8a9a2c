#include "runtime/dispatch.h"

#include <algorithm>
#include <stdexcept>

namespace jq {

// A set that extends another has no kKernels of its own.
#define JQ_DECLARE(set)                        \
  namespace set {                              \
  extern const Kernels kKernels;               \
  extern const ProductKernels kProductKernels; \
  extern const FusedKernels kFusedKernels;     \
  extern const BlockKernels kBlockKernels;     \
  }
JQ_DECLARE(portable)
JQ_DECLARE(avx2)
JQ_DECLARE(avx_vnni)
JQ_DECLARE(avx512)
JQ_DECLARE(vnni)
JQ_DECLARE(amx)
JQ_DECLARE(neon)
JQ_DECLARE(dotprod)
JQ_DECLARE(i8mm)
#define JQ_SET(set, base) \
  #set, base::kKernels, set::kProductKernels, set::kFusedKernels, set::kBlockKernels

namespace {

// JQ_HAS_<set> is defined where that set was built.
std::deque<Backend> find_usable() {
  std::deque<Backend> backends;
  const auto add = [&](const char* name, const Kernels& kernels, const ProductKernels& product,
                       const FusedKernels& fused, const BlockKernels& blocks,
                       std::initializer_list<const char*> needs) -> Backend* {
    const auto& features = cpu_features();
    for (const char* need : needs) {
      if (std::find(features.begin(), features.end(), need) == features.end()) return nullptr;
    }
    return &backends.emplace_front(name, kernels, product, fused, blocks);
  };
  add(JQ_SET(portable, portable), {});
#if JQ_HAS_avx2
  if (!add(JQ_SET(avx2, avx2), {"avx2", "fma", "f16c"})) return backends;
#endif
#if JQ_HAS_avx_vnni
  add(JQ_SET(avx_vnni, avx2), {"avx_vnni"});
#endif
#if JQ_HAS_avx512
  if (!add(JQ_SET(avx512, avx512),
           {"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"})) {
    return backends;
  }
#endif
#if JQ_HAS_vnni
  add(JQ_SET(vnni, avx512), {"avx512_vnni"});
#endif
#if JQ_HAS_amx
  if (auto* set = add(JQ_SET(amx, avx512), {"avx512_vnni", "amx_int8"})) {
    set->thin_product = &vnni::kProductKernels;
    set->min_rows = 5;    // A tile costs the same however few of its 16 rows are filled.
    set->min_depth = 24;  // It also multiplies 64 depths, however many of them are padding.
  }
#endif
#if JQ_HAS_neon
  add(JQ_SET(neon, neon), {"neon"});
#endif
#if JQ_HAS_dotprod
  add(JQ_SET(dotprod, neon), {"dotprod"});
#endif
#if JQ_HAS_i8mm
  if (auto* set = add(JQ_SET(i8mm, neon), {"dotprod", "i8mm"})) {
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

const Backend& find_backend(std::string_view name) {
  for (Backend& backend : usable_backends()) {
    if (name == "auto" || name == backend.name) return backend;
  }
  throw std::invalid_argument("the back end '" + std::string(name) +
                              "' is not usable on this machine; see jaxquant.backends()");
}

}  // namespace jq
