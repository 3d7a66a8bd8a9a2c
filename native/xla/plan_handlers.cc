// The target that runs a stretch of a model. XLA instantiates each call site once, and keeps the
// plan that this makes for as long as the executable lives.
//
// jaxquant/_graph/plan/attributes.py describes the attributes. They are no stored format: an export
// never holds this target.
#include "plan/plan.h"
#include "runtime/huge_pages.h"
#include "xla/call.h"
#include "xla/thread_pool.h"

namespace jq {
namespace {

constexpr const char* kPlanName = "jaxquant_plan_v1";

constexpr size_t kDigestLength = 64;

struct Constant {
  std::string_view digest;
  LentBytes bytes;
};
using Constants = std::vector<Constant>;

// Gives nothing if one of the constants is not on loan.
std::optional<Constants> borrow_constants(std::string_view digests, const Borrower& borrower) {
  Constants constants;
  for (size_t start = 0; start < digests.size(); start += kDigestLength) {
    const std::string_view digest = digests.substr(start, kDigestLength);
    const std::optional<LentBytes> bytes = borrower.find(digest);
    if (!bytes) return std::nullopt;
    constants.push_back({digest, *bytes});
  }
  return constants;
}

// A value is its tensor, its constant's index, its type, its rank, and then its shape.
std::vector<Value> decode_values(Shape numbers, const Constants& constants) {
  constexpr int64_t kMaxSize = INT32_MAX, kMaxRank = 32;
  std::vector<Value> values;
  for (size_t rank = 0; numbers.count > 0; numbers = numbers.after(4 + rank)) {
    require(numbers.count > 4 && numbers[3] > 0 && numbers[3] <= kMaxRank &&
                (rank = numbers[3]) <= numbers.count - 4 && numbers[2] >= 0 &&
                numbers[2] <= static_cast<int64_t>(Type::kFloat32),
            "a value is damaged");
    Value value = {{{static_cast<Type>(numbers[2]), numbers.after(4).first(rank)}, nullptr},
                   numbers[0]};
    int64_t room = kMaxSize;
    for (const int64_t length : value.shape) {
      require(length > 0 && (room /= length) > 0, "a value is empty or too large");
    }
    if (const size_t index = numbers[1]; !value.varies()) {
      require(index < constants.size() && constants[index].bytes.size == value.bytes() &&
                  reinterpret_cast<uintptr_t>(constants[index].bytes.data) % value.item_size() == 0,
              "a constant does not match its value");
      value.data = const_cast<uint8_t*>(constants[index].bytes.data);
      value.digest = constants[index].digest;
    }
    values.push_back(value);
  }
  return values;
}

Step decode_step(const Attributes& call, const Constants& constants) {
  std::vector<Value> values = decode_values(call.sizes("values"), constants);
  require(values.size() > 1 && values.size() <= kMaxOperands + 1,
          "a step has too few or too many values");
  Step step = {Op::kOperator, {values.begin(), values.end() - 1}, values.back()};
  if (const auto name = call.get<std::string_view>("name"); name == "join_channels") {
    step.op = Op::kJoinChannels;
  } else if (name == "slice_channels") {
    step.op = Op::kSliceChannels, step.options.numbers = call.sizes("numbers");
  } else {
    step.general = &find_operator(name);
    step.options = call.options_of(*step.general);
  }
  return step;
}

Graph decode_graph(const Attributes& call, const Constants& constants) {
  Graph graph;
  graph.inputs = decode_values(call.sizes("inputs"), constants);
  graph.outputs = decode_values(call.sizes("outputs"), constants);
  const Attributes steps = {call.get<ffi::Dictionary>("steps")};
  for (size_t i = 0; i < steps.attributes.size(); ++i) {
    graph.steps.push_back(decode_step({steps.get<ffi::Dictionary>(std::to_string(i))}, constants));
  }
  graph.tensors = graph.inputs.size() + graph.steps.size();
  return graph;
}

// An executable that is unpickled is instantiated before its constants are lent. Its plan is then
// prepared by the first call.
class PlanState {
 public:
  static inline ffi::TypeId id = {};

  // Gives null if the plan is not prepared yet, and its constants are not on loan.
  const Plan* plan(const ffi::Dictionary& attributes) {
    if (is_prepared_.load(std::memory_order_acquire)) return &*plan_;
    const std::lock_guard lock(mutex_);
    if (!plan_) {
      const Attributes call = {attributes};
      const Borrower borrower;
      const auto constants = borrow_constants(call.get<std::string_view>("constants"), borrower);
      if (!constants) return nullptr;
      plan_.emplace(decode_graph(call, *constants),
                    find_backend(call.get<std::string_view>("backend")));
      is_prepared_.store(true, std::memory_order_release);
    }
    return &*plan_;
  }

 private:
  std::atomic<bool> is_prepared_{false};
  std::mutex mutex_;
  std::optional<Plan> plan_;
};

ffi::ErrorOr<std::unique_ptr<PlanState>> instantiate(ffi::Dictionary attributes) try {
  auto state = std::make_unique<PlanState>();
  state->plan(attributes);
  return state;
} catch (const std::exception& error) {
  return ffi::Unexpected(as_error(kPlanName, error));
}

ffi::Error execute(ffi::ThreadPool pool, PlanState* state, ffi::Dictionary attributes,
                   ffi::RemainingArgs in, ffi::RemainingRets out) try {
  const Plan* plan = state->plan(attributes);
  require(
      plan,
      "the weights that this program was compiled for are not in this process, or were "
      "changed in place; load their Model and call it first, or store the program with jax.export");
  std::vector<Tensor> buffers;
  buffers.reserve(in.size() + out.size());
  for (size_t i = 0; i < in.size(); ++i)
    buffers.push_back(as_tensor(in.get<ffi::AnyBuffer>(i).value()));
  for (size_t i = 0; i < out.size(); ++i) {
    advise_huge_pages(buffers.emplace_back(as_tensor(*out.get<ffi::AnyBuffer>(i).value())));
  }
  XlaThreads threads(pool);
  Executor executor(&threads);
  plan->run(executor, {buffers.data(), in.size()}, {buffers.data() + in.size(), out.size()});
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return as_error(kPlanName, error);
}

// XLA wants the state's type before the handlers. JAX would register them in the other order,
// unless its back ends were started already. So the first call, which asks for metadata, does it.
XLA_FFI_Error* call_instantiate(XLA_FFI_CallFrame* frame) {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<PlanState>();
  static std::mutex mutex;
  if (const std::lock_guard lock(mutex); PlanState::id.type_id == 0) {
    if (auto* error = ffi::Ffi::RegisterTypeId(frame->api, kPlanName, &PlanState::id, &kInfo))
      return error;
  }
  static const ffi::Ffi* handler = ffi::Ffi::BindInstantiate().Attrs().To(instantiate).release();
  return handler->Call(frame);
}

XLA_FFI_DEFINE_HANDLER(kExecute, execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::State<PlanState>>()
                           .Attrs()
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

const PlanTarget plan_target = {reinterpret_cast<void*>(call_instantiate),
                                reinterpret_cast<void*>(kExecute)};

}  // namespace jq
