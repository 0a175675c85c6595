#include "cli/inputs.h"

#include <ATen/core/jit_type.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "inputs/arrays.h"
#include "inputs/made_up.h"
#include "inputs/torch_archive.h"
#include "torch_private/no_hook.h"

namespace halfwatch::cli {
namespace {

namespace fs = std::filesystem;
using c10::IValue;
using inputs::made_up;
using inputs::number_in;
using inputs::refuse;

IValue from_file(const std::string& file) {
  std::optional<IValue> arrays = inputs::read_arrays(file);
  return arrays ? *std::move(arrays) : inputs::read_saved(file);
}

/// For a dict whose keys are not the parameters' names, which is then the cause.
void check_keys(const std::string& file, const IValue& value,
                c10::ArrayRef<c10::Argument> parameters) {
  if (!value.isGenericDict()) return;
  std::vector<std::string> names;
  for (const c10::Argument& parameter : parameters) {
    if (parameter.type()->repr_str().find("Dict[") != std::string::npos) return;
    names.push_back(parameter.name());
  }
  for (const auto& item : value.toGenericDict()) {
    if (!item.key().isString() || std::ranges::count(names, item.key().toStringRef()) > 0) continue;
    refuse(file, fmt::format("it holds '{}', and the method's arguments are: {}",
                             item.key().toStringRef(), fmt::join(names, ", ")));
  }
}

/// The text as a number, a bool, None or a string, if that is what `type` takes.
std::optional<IValue> plain_value(const std::string& text, const c10::TypePtr& type) {
  const auto takes = [&](const IValue& value) { return value.type()->isSubtypeOf(*type); };
  if ((text == "None" || text == "none") && takes(IValue())) return IValue();
  if (at::TensorType::get()->isSubtypeOf(*type)) return std::nullopt;  // "3" is then a shape
  if ((text == "True" || text == "true") && takes(true)) return true;
  if ((text == "False" || text == "false") && takes(false)) return false;
  if (const auto whole = number_in<int64_t>(text); whole && takes(*whole)) return *whole;
  if (const auto real = number_in<double>(text); real && takes(*real)) return *real;
  if (takes(text)) return text;
  return std::nullopt;
}

/// `next` is the parameter that the input is for, if there is one.
IValue read_input(const std::string& text, const c10::Argument* next) {
  std::error_code error;
  if (fs::exists(text, error)) return from_file(text);
  if (next != nullptr) {
    if (auto value = plain_value(text, next->type())) return *std::move(value);
  }
  if (auto tensor = made_up(text)) return *std::move(tensor);
  if (next != nullptr && !at::TensorType::get()->isSubtypeOf(*next->type())) {
    refuse(text, fmt::format("there is no such file, and it is not the {} that '{}' takes",
                             next->type()->repr_str(), next->name()));
  }
  refuse(text, "there is no such file, and it is not a shape such as 1x16 or 1x16:int64:0..99");
}

/// The value as a `type`, if it is one. A pickle's containers come without their element types,
/// which TorchScript insists on.
std::optional<IValue> typed(const IValue& value, const c10::TypePtr& type) {
  const auto inner = type->containedTypes();
  if (type->isUnionType()) {
    if (value.type()->isSubtypeOf(*type)) return value;
    for (const c10::TypePtr& choice : inner) {
      if (auto result = typed(value, choice)) return result;
    }
    return std::nullopt;
  }
  if (value.isList() && type->kind() == c10::ListType::Kind) {
    c10::impl::GenericList list(inner[0]);
    for (const IValue& item : value.toListRef()) {
      const auto element = typed(item, inner[0]);
      if (!element) return std::nullopt;
      list.push_back(*element);
    }
    return list;
  }
  if (value.isGenericDict() && type->kind() == c10::DictType::Kind) {
    c10::impl::GenericDict dict(inner[0], inner[1]);
    for (const auto& item : value.toGenericDict()) {
      const auto key = typed(item.key(), inner[0]);
      const auto element = typed(item.value(), inner[1]);
      if (!key || !element) return std::nullopt;
      dict.insert(*key, *element);
    }
    return dict;
  }
  if (value.isTuple() && type->kind() == c10::TupleType::Kind) {
    std::vector<IValue> items = value.toTupleRef().elements().vec();
    if (items.size() != inner.size()) return std::nullopt;
    for (size_t i = 0; i < items.size(); ++i) {
      const auto element = typed(items[i], inner[i]);
      if (!element) return std::nullopt;
      items[i] = *element;
    }
    return c10::ivalue::Tuple::createNamed(std::move(items), type);
  }
  if (value.isInt() && type->kind() == c10::FloatType::Kind)
    return static_cast<double>(value.toInt());
  return value.type()->isSubtypeOf(*type) ? std::optional(value) : std::nullopt;
}

/// Fills a method's parameters. What returns false has changed nothing.
class Binding {
 public:
  explicit Binding(c10::ArrayRef<c10::Argument> parameters)
      : parameters_(parameters), values_(parameters.size()) {}

  /// The first parameter with no value yet.
  [[nodiscard]] const c10::Argument* next() const {
    const size_t index = next_index();
    return index < parameters_.size() ? &parameters_[index] : nullptr;
  }

  /// A dict holds arguments by name if it can, and a tuple several unless it can be one. A dict's
  /// only tensor may have any name.
  bool add(const IValue& value) {
    if (value.isGenericDict() && by_name(value.toGenericDict())) return true;
    if (set(next_index(), value)) return true;
    if (value.isTuple()) return in_order(value.toTupleRef());
    return value.isGenericDict() && value.toGenericDict().size() == 1 &&
           value.toGenericDict().begin()->value().isTensor() &&
           set(next_index(), value.toGenericDict().begin()->value());
  }

  [[nodiscard]] std::optional<std::vector<IValue>> with_defaults() const {
    std::vector<IValue> all;
    for (size_t i = 0; i < values_.size(); ++i) {
      const auto& value = values_[i] ? values_[i] : parameters_[i].default_value();
      if (!value) return std::nullopt;
      all.push_back(*value);
    }
    return all;
  }

 private:
  [[nodiscard]] size_t next_index() const {
    return std::ranges::find_if(values_, [](const auto& value) { return !value; }) -
           values_.begin();
  }

  bool set(size_t index, const IValue& value) {
    if (index >= values_.size() || values_[index]) return false;
    values_[index] = typed(value, parameters_[index].type());
    return values_[index].has_value();
  }

  bool by_name(const c10::impl::GenericDict& dict) {
    Binding trial = *this;
    for (const auto& item : dict) {
      if (!item.key().isString()) return false;
      const auto* named =
          std::ranges::find(parameters_, item.key().toStringRef(), &c10::Argument::name);
      if (!trial.set(named - parameters_.begin(), item.value())) return false;
    }
    *this = std::move(trial);
    return !dict.empty();
  }

  bool in_order(const c10::ivalue::Tuple& tuple) {
    Binding trial = *this;
    for (const IValue& item : tuple.elements()) {
      if (!trial.set(trial.next_index(), item)) return false;
    }
    *this = std::move(trial);
    return true;
  }

  c10::ArrayRef<c10::Argument> parameters_;
  std::vector<std::optional<IValue>> values_;
};

}  // namespace

std::optional<std::vector<IValue>> bind_inputs(c10::ArrayRef<c10::Argument> parameters,
                                               const std::vector<std::string>& texts) {
  Binding binding(parameters);
  for (const std::string& text : texts) {
    const IValue value = read_input(text, binding.next());
    if (!binding.add(value)) return check_keys(text, value, parameters), std::nullopt;
  }
  return binding.with_defaults();
}

std::vector<std::vector<IValue>> bind_calls(const std::string& method,
                                            c10::ArrayRef<c10::Argument> parameters,
                                            const std::vector<std::string>& texts) {
  std::vector<std::vector<IValue>> calls;
  Binding binding(parameters);
  for (size_t i = 0; i < texts.size(); ++i) {
    const IValue value = read_input(texts[i], binding.next());
    if (!binding.add(value)) {
      check_keys(texts[i], value, parameters);
      throw Error(wrong_inputs(method, parameters));
    }
    const bool may_end = binding.next() == nullptr || value.isTuple() || value.isGenericDict();
    if (const auto call = binding.with_defaults(); call && may_end && i + 1 < texts.size()) {
      calls.push_back(*call);
      binding = Binding(parameters);
    }
  }
  const auto last = binding.with_defaults();
  if (!last) throw Error(wrong_inputs(method, parameters));
  calls.push_back(*last);
  return calls;
}

std::string wrong_inputs(const std::string& method, c10::ArrayRef<c10::Argument> parameters) {
  std::vector<std::string> wanted;
  for (const c10::Argument& parameter : parameters)
    wanted.push_back(fmt::format("{} {}", parameter.type()->repr_str(), parameter.name()));
  return fmt::format(
      "{}({}) does not take the inputs given; add each in order with --input FILE or --input "
      "1x16:int64",
      method, fmt::join(wanted, ", "));
}

std::vector<IValue> copy_inputs(c10::ArrayRef<c10::Argument> parameters,
                                const std::vector<IValue>& inputs) {
  const detail::NoHookGuard no_hook;
  const IValue copy = IValue(c10::ivalue::Tuple::create(inputs)).deepcopy();
  std::vector<IValue> values = copy.toTupleRef().elements().vec();
  for (size_t i = 0; i < values.size(); ++i) {  // deepcopy drops the names of named tuples
    values[i] = typed(values[i], parameters[i].type()).value_or(values[i]);
  }
  return values;
}

}  // namespace halfwatch::cli
