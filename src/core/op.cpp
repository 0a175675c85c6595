#include "core/op.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

namespace halfwatch::detail {
namespace {

uint64_t aten_traits(const Op& op) {
  const auto tagged = [&](at::Tag tag) { return op.handle && op.handle->hasTag(tag); };
  std::string_view name = op.short_name();
  constexpr std::string_view kPrefix = "_foreach_";
  const bool many = name.starts_with(kPrefix);
  if (many) name.remove_prefix(kPrefix.size());
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  uint64_t traits = traits_of(name);
  if (many) traits |= kForeach;
  if (name.find("_backward") != std::string_view::npos) traits |= kBackward;
  if (tagged(at::Tag::pointwise) || (traits & (kAdds | kProduct | kCasts)) != 0) {
    traits |= kPointwise;
  }
  if (tagged(at::Tag::nondeterministic_seeded)) traits |= kRandom;
  if (tagged(at::Tag::inplace_view) || name == "requires_grad") traits |= kMetadata;
  return traits;
}

/// What fused attention hands on to its backward op, which can be worked out from the operands.
bool from_attention_itself(std::string_view parameter) {
  return parameter == "out" || parameter == "logsumexp" || parameter == "rng_state" ||
         parameter == "unused" || parameter.starts_with("philox_");
}

Op make_op(const c10::FunctionSchema& schema, const std::optional<c10::OperatorHandle>& handle) {
  Op op{.name = schema.name(), .returns = schema.returns().size(), .handle = handle};
  const std::string_view space = std::string_view(op.name).substr(0, op.name.find("::"));
  if (space == "aten") {
    op.traits = aten_traits(op);
  } else {
    op.traits = space.find("c10d") != std::string_view::npos ? kCollective : kCustom;
  }
  for (const c10::Argument& argument : schema.arguments()) {
    c10::TypePtr type = argument.real_type();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    const size_t position = op.parameters.size();
    Parameter parameter{.name = argument.name()};
    parameter.written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    parameter.read = !argument.is_out() && !(position == 0 && op.is(kShapeOnly)) &&
                     !(position == 0 && op.is(kOverwrites) && parameter.written) &&
                     !(position == 1 && op.is(kBorrowsType)) &&
                     !(op.is(kPadsStatistics) && from_attention_itself(parameter.name));
    parameter.number =
        type->kind() == c10::NumberType::Kind || type->kind() == c10::FloatType::Kind;
    parameter.dtype = type->kind() == c10::ScalarTypeType::Kind;
    if (parameter.written) op.traits |= kMutates;
    op.parameters.push_back(std::move(parameter));
  }
  return op;
}

/// Finds an op's description without a lock, and forgets ops that are unloaded, since another op
/// may then get the same handle.
class Registry final : public c10::OpRegistrationListener {
 public:
  static Registry& instance() {
    static Registry* const registry = [] {
      auto listener = std::make_unique<Registry>();
      Registry* raw = listener.get();
      // Kept for the life of the process, as the hook is.
      static const auto* const registration = new c10::RegistrationHandleRAII(
          c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
      static_cast<void>(registration);
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return raw;
    }();
    return *registry;
  }

  const Op& find(const c10::OperatorHandle& handle) {
    std::atomic<const Op*>& recent = slot(handle);
    const Op* op = recent.load(std::memory_order_acquire);
    if (op != nullptr && op->handle == handle) return *op;
    const std::scoped_lock lock(mutex_);
    const Op*& known = known_[handle];
    if (known == nullptr) known = &add(handle);
    recent.store(known, std::memory_order_release);
    return *known;
  }

  const Op& recorded(std::string_view name) {
    constexpr size_t kMaxNames = 4096;
    const std::scoped_lock lock(mutex_);
    auto found = recorded_.find(name);
    if (found == recorded_.end()) {
      const std::string key(recorded_.size() < kMaxNames ? name : "recorded");
      found = recorded_.try_emplace(key, Op{.name = key, .traits = kCustom}).first;
    }
    return found->second;
  }

  void onOperatorRegistered(const c10::OperatorHandle& /*handle*/) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
    const std::scoped_lock lock(mutex_);
    known_.erase(handle);
    slot(handle).store(nullptr);
  }

 private:
  static constexpr unsigned kSlotBits = 13;

  const Op& add(const c10::OperatorHandle& handle) {
    Op& op = all_.emplace_back(make_op(handle.schema(), handle));
    const auto flag = std::ranges::find_if(op.parameters, [](const Parameter& parameter) {
      return parameter.name == "training" || parameter.name == "use_input_stats";
    });
    if (!op.is(kKeepsAverages) || flag == op.parameters.end()) return op;
    Op& training = all_.emplace_back(op);
    training.traits |= kMutates;
    for (Parameter& parameter : training.parameters)
      parameter.written |= parameter.name.starts_with("running_");
    op.in_training = &training;
    op.training_flag = flag - op.parameters.begin();
    return op;
  }

  std::atomic<const Op*>& slot(const c10::OperatorHandle& handle) {
    const uint64_t mixed = std::hash<c10::OperatorHandle>()(handle) * 0x9e3779b97f4a7c15ULL;
    return recent_[mixed >> (64 - kSlotBits)];
  }

  std::array<std::atomic<const Op*>, size_t{1} << kSlotBits> recent_{};
  std::mutex mutex_;
  std::unordered_map<c10::OperatorHandle, const Op*> known_;
  std::deque<Op> all_;
  std::map<std::string, Op, std::less<>> recorded_;
};

}  // namespace

std::optional<size_t> Op::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? std::nullopt : std::optional(found - parameters.begin());
}

void for_each_tensor_in(const c10::IValue& container,
                        c10::function_ref<void(const at::Tensor&)> fn) {
  const Arguments items =
      container.isList() ? container.toListRef() : container.toTupleRef().elements().asArrayRef();
  for (const c10::IValue& item : items) for_each_tensor(item, fn);
}

[[gnu::hot]] const Op& classify(const c10::OperatorHandle& handle) {
  return Registry::instance().find(handle);
}

Op describe(const c10::FunctionSchema& schema) {
  return make_op(schema, c10::Dispatcher::singleton().findSchema(schema.operator_name()));
}

const Op& recorded_op(std::string_view name) { return Registry::instance().recorded(name); }

bool op_exists(const std::string& name) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const char* overload : {"", "Tensor", "Scalar"}) {
    if (dispatcher.findOp({name, overload})) return true;
  }
  return std::ranges::any_of(dispatcher.getAllOpNames(),
                             [&](const c10::OperatorName& op) { return op.name == name; });
}

}  // namespace halfwatch::detail
