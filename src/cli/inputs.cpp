#include "cli/inputs.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import_read.h>

#include <charconv>
#include <cmath>
#include <filesystem>
#include <regex>

#include "cli/archive.h"
#include "cli/dtypes.h"
#include "core/files.h"
#include "core/quiet.h"

namespace halfwatch::cli {
namespace {

namespace fs = std::filesystem;
using c10::IValue;

constexpr double kMostElements = 4e9;

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// The least and greatest values that can be drawn. Narrow floats are drawn in fp32.
std::pair<double, double> bounds_of(at::ScalarType dtype) {
  constexpr double kExact = 0x1p53;
  switch (dtype) {
    case at::kBool:
      return {0, 1};
    case at::kByte:
      return {0, UINT8_MAX};
    case at::kInt:
      return {INT32_MIN, INT32_MAX};
    case at::kLong:
      return {-kExact, kExact};
    case at::kDouble:
      return {std::numeric_limits<double>::lowest(), std::numeric_limits<double>::max()};
    default:
      return {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max()};
  }
}

/// "1x16", "1x16:int64", "1x16:int64:1..100" or "1x16:fp32:1e4". Absent for any other text.
std::optional<at::Tensor> made_up(const std::string& text) {
  static const std::regex spec(
      fmt::format(R"((\d{{1,12}}(?:[x,]\d{{1,12}})*)(?::(\w+)(?::({0})(?:\.\.({0}))?)?)?)",
                  R"([-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"));
  std::smatch parts;
  if (text.size() > 256 || !std::regex_match(text, parts, spec)) return std::nullopt;
  std::vector<int64_t> shape;
  double elements = 1;
  std::istringstream sizes(parts[1]);
  for (int64_t size = 0; sizes >> size; sizes.ignore()) {
    shape.push_back(size);
    elements *= static_cast<double>(size);
  }
  if (elements > kMostElements) refuse(text, "a made-up input has at most 4e9 elements");
  const at::ScalarType dtype = parts[2].matched ? dtype_named(parts[2]) : at::kFloat;
  const bool floating = c10::isFloatingType(dtype);
  if (!parts[3].matched) return (floating ? at::randn(shape) : at::full(shape, 1)).to(dtype);

  const auto low = number_in<double>(parts[3].str());
  const auto high = parts[4].matched ? number_in<double>(parts[4].str()) : low;
  const auto [least, greatest] = bounds_of(dtype);
  if (!low || !high || *low < least || *high > greatest || (floating && *high - *low > greatest))
    refuse(text, fmt::format("the range does not fit {}", parts[2].str()));
  if (*high < *low) refuse(text, "the range ends before it starts");
  if (floating) {
    const at::ScalarType drawn = dtype == at::kDouble ? at::kDouble : at::kFloat;
    return at::full(shape, 0.0, drawn).uniform_(*low, *high).to(dtype);
  }
  if (std::trunc(*low) != *low || std::trunc(*high) != *high)
    refuse(text, fmt::format("{} takes whole numbers", parts[2].str()));
  return at::randint(static_cast<int64_t>(*low), static_cast<int64_t>(*high) + 1, shape).to(dtype);
}

IValue from_file(const std::string& file) {
  detail::check_size(file, detail::kLargestTensorFile);
  records_of(file, "give a tensor, or a tuple or dict of them, from torch.save");
  try {
    caffe2::serialize::PyTorchStreamReader reader(file);
    return torch::jit::readArchiveAndTensors("data", "", "", std::nullopt, std::nullopt,
                                             at::Device(at::kCPU), reader);
  } catch (const std::exception&) {
    refuse(file,
           "it holds other objects than tensors, numbers and plain tuples, lists and dicts, which "
           "are all that LibTorch reads; save an OrderedDict or other mapping as dict(x), and a "
           "named tuple as tuple(x)");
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

  /// A dict holds arguments by name if it can, and a tuple several unless it can be one.
  bool add(const IValue& value) {
    if (value.isGenericDict() && by_name(value.toGenericDict())) return true;
    return set(next_index(), value) || (value.isTuple() && in_order(value.toTupleRef()));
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
    if (!binding.add(read_input(text, binding.next()))) return std::nullopt;
  }
  return binding.with_defaults();
}

std::vector<IValue> copy_inputs(c10::ArrayRef<c10::Argument> parameters,
                                const std::vector<IValue>& inputs) {
  const detail::Quiet quiet;
  const IValue copy = IValue(c10::ivalue::Tuple::create(inputs)).deepcopy();
  std::vector<IValue> values = copy.toTupleRef().elements().vec();
  for (size_t i = 0; i < values.size(); ++i) {  // deepcopy drops the names of named tuples
    values[i] = typed(values[i], parameters[i].type()).value_or(values[i]);
  }
  return values;
}

}  // namespace halfwatch::cli
