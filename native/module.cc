// The Python module: handler capsules, and what this processor can run.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/probe.h"
#include "plan/plan.h"
#include "runtime/dispatch.h"
#include "xla/targets.h"

namespace nb = nanobind;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// The loan ends before the array is let go.
struct ArrayLoan {
  Bytes array;
  jq::Loan loan;
};

nb::capsule lend(std::string digest, const Bytes& array) {
  const jq::LentBytes bytes = {array.data(), static_cast<int64_t>(array.size())};
  return nb::capsule(new ArrayLoan{array, {std::move(digest), bytes}},
                     [](void* loan) noexcept { delete static_cast<ArrayLoan*>(loan); });
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("version") = JQ_VERSION;
  module.attr("jaxlib_version") = JQ_JAXLIB_VERSION;
  module.def("cpu_features", jq::cpu_features);
  module.def("targets", [](const std::string& platform) {
    nb::dict capsules;
    for (const auto& [name, handler] : jq::targets[platform]) {
      capsules[name.c_str()] = nb::capsule(handler);
    }
    return capsules;
  });
  module.def("plan_target", [] {
    nb::dict handlers;
    handlers["instantiate"] = nb::capsule(jq::plan_target.instantiate);
    handlers["execute"] = nb::capsule(jq::plan_target.execute);
    return handlers;
  });
  module.def("plan_operators", [] {
    nb::dict found;
    for (const jq::Operator& op : jq::operators()) {
      nb::dict operands;
      for (const jq::Operand& operand : op.operands)
        operands[operand.name.data()] = operand.is_data;
      if (op.uses & jq::Operator::kStep) found[op.name.data()] = operands;
    }
    return found;
  });
  module.def("lend", lend);
  module.def("arranged_bytes", jq::arranged_bytes);
  module.def("plan_counts", [] {
    nb::dict counts;
    for (size_t i = 0; i < std::size(jq::plan_counts); ++i) {
      counts[jq::kPlanCountNames[i]] = jq::plan_counts[i].load();
    }
    return counts;
  });
  module.def("fused_products", [] { return jq::fused_products.load(); });
  module.def("call_counts", [] {
    nb::dict counts;
    for (const auto& backend : jq::usable_backends()) {
      counts[backend.name] = backend.calls.load();
    }
    return counts;
  });
#ifdef JQ_HAS_cuda
  module.def("gpu_runs_primitives", jq::cuda::runs_primitives);
  module.def("gpu_runs_products", jq::cuda::runs_products);
#endif
  module.def("cuda_calls", [] { return jq::cuda_calls.load(); });
}
