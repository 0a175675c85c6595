#include "ops/op.h"

#include <ATen/Context.h>
#include <c10/core/DynamicCast.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "core/thresholds.h"
#include "ops/table.h"

namespace halfwatch::detail {
namespace {

constexpr std::string_view kForeachPrefix = "_foreach_";

/// As the table has it.
std::string_view base_name(const Op& op) {
  if (!op.name.starts_with("aten::")) return {};
  std::string_view name = op.short_name();
  if (name.starts_with(kForeachPrefix)) name.remove_prefix(kForeachPrefix.size());
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

uint64_t aten_facts(const Op& op) {
  const auto tagged = [&](at::Tag tag) { return op.handle && op.handle->hasTag(tag); };
  const std::string_view name = base_name(op);
  uint64_t facts = facts_of(name);
  if (op.short_name().starts_with(kForeachPrefix)) facts |= kForeach;
  if (name.find("_backward") != std::string_view::npos) facts |= kBackward;
  if (tagged(at::Tag::pointwise)) facts |= kPointwise;
  if (tagged(at::Tag::nondeterministic_seeded)) facts |= kRandom;
  if (tagged(at::Tag::inplace_view) || name == "requires_grad") facts |= kMetadata;
  return facts;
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
    op.facts = aten_facts(op);
  } else {
    op.facts = space.find("c10d") != std::string_view::npos ? kCollective : kCustom;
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
    if (parameter.written) op.facts |= kMutates;
    op.parameters.push_back(std::move(parameter));
  }
  op.finish();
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
      found = recorded_.try_emplace(key, Op{.name = key, .facts = kCustom}).first;
      found->second.finish();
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
    training.facts |= kMutates;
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

void Op::finish() {
  static const auto* const opaque = new OpModel;
  // Of an op that a compiled model names but does not call, the parameters are not known.
  const OpModel* const named = handle ? OpTable::find(base_name(*this)).model.get() : nullptr;
  model = formula != nullptr ? &fused_model() : named != nullptr ? named : opaque;
  if (named == nullptr) facts |= kHidesExtremes | (formula == nullptr ? uint64_t{kHidesInFp16} : 0);
  if (find("reduce")) facts = (facts & ~(kExact | kScatters)) | kHidesInFp16;
  for (size_t i = 0; i < parameters.size(); ++i) {
    Parameter& parameter = parameters[i];
    parameter.handling = model->handling(*this, {}, i);
    // A fused kernel may read only a little of a large tensor.
    const bool hides =
        formula == nullptr && !is(kCustom) &&
        !parameter.handling.any(Handling::shows | Handling::copies | Handling::tests);
    const bool scaled = find("scale_a").has_value();
    parameter.scanned_up_to = hides || scaled                ? INT64_MAX
                              : is(kReplaces)                ? 1
                              : is(kMixes | kAdds | kCopies) ? 0
                                                             : kSmallTensor;
    parameter.scanned_if_wide = is(kHidesExtremes) && formula == nullptr && !is(kCustom | kMixes);
  }
}

bool Op::repeatable(Arguments args) const {
  if (!handle || is(kCustom | kCollective | kUnrepeatable | kAllocates | kMetadata)) return false;
  // Attention and recurrent ops are marked random for the sake of a dropout that is mostly off.
  for (size_t i = 0; is(kRandom) && i < args.size(); ++i) {
    const std::string& parameter = parameters[i].name;
    if (parameter.starts_with("dropout") && number_in(args[i]) == 0) return true;
    if (parameter.starts_with("train") && args[i] == c10::IValue(false)) return true;
  }
  return !is(kRandom);
}

bool Op::hides_in_fp16() const {
  return is(kHidesInFp16) &&
         (!is(kAttention) || at::globalContext().allowFP16BF16ReductionMathSDP());
}

bool Op::may_make_mask(double literal) const {
  // A positive one has to be multiplied by a flag, as in `(1 - keep) * 1e4`.
  const bool may_multiply = parameters.size() > 1 && !is(kMoves | kReplaces);
  return literal <= -kMaskMagnitude || literal >= (may_multiply ? kMaskMagnitude : HUGE_VAL);
}

bool Op::keeps_small_values(Arguments args) const {
  for (size_t i = 0; is(kExact) && i < args.size(); ++i) {
    if (!parameters[i].number && !args[i].isTensor()) continue;
    const double size = std::abs(number_in(args[i]).value_or(0));
    if (size > 0 && size < 1 &&
        (parameters[i].name == "alpha" || size < coarse_limit(limits(Format::fp16))))
      return false;
  }
  return is(kExact);
}

std::optional<size_t> Op::scattered(Arguments args) const {
  if (!is(kScatters) || !parameters[0].written || argument(args, "accumulate") == c10::IValue(true))
    return std::nullopt;
  size_t place = args.size() - 1;
  while (!args[place].isTensor()) --place;
  return place;
}

const c10::IValue& Op::argument(Arguments args, std::string_view parameter) const {
  static const auto* const none = new c10::IValue;
  const std::optional<size_t> place = args.empty() ? std::nullopt : find(parameter);
  return place ? args[*place] : *none;
}

std::optional<double> number_in(const c10::IValue& argument) {
  if (argument.isDouble() || argument.isInt() || argument.isBool())
    return argument.toScalar().toDouble();
  if (!argument.isTensor()) return std::nullopt;
  const at::Tensor& tensor = argument.toTensor();
  if (!tensor.defined() || !is_wrapped_number(tensor) || !tensor.is_cpu() || tensor.is_complex() ||
      !tensor.has_storage() || tensor.storage().data() == nullptr)
    return std::nullopt;
  return c10::fetch_and_cast<double>(tensor.scalar_type(), tensor.const_data_ptr());
}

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

const Op& classify(const c10::OperatorHandle& handle) { return Registry::instance().find(handle); }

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
