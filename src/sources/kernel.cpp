#include "sources/kernel.h"

#include <fmt/format.h>

#include <map>
#include <mutex>

#include "core/fork_safe.h"
#include "core/json_reader.h"
#include "trace/step.h"

namespace halfwatch::detail {
namespace {

/// JSON has no Inf and no NaN, so they come as text.
double number_of(const Parsed& value) {
  return value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
}

size_t slot_below(const Parsed& value, size_t count) {
  const auto slot = value.get<size_t>();
  if (slot >= count) throw Error(fmt::format("{} is not below {}", slot, count));
  return slot;
}

std::vector<size_t> slots_below(const Parsed& object, const char* key, size_t count) {
  std::vector<size_t> slots;
  for (const Parsed& value : object.value(key, Parsed::array()))
    slots.push_back(slot_below(value, count));
  return slots;
}

class KernelReader {
 public:
  KernelReader(CompiledKernel& kernel, const Parsed& root) : kernel_(kernel) {
    kernel.tensors_before = field<size_t>(root, "before");
    kernel.tensors_after = field<size_t>(root, "after");
    kernel.sizes = field<size_t>(root, "sizes");
    for (const Parsed& place : member(root, "places")) add_place(place);
    for (const Parsed& weight : member(root, "weights")) {
      kernel.weights.emplace_back(slot_below(weight.at(0), kernel.tensors_before),
                                  weight.at(1).get<std::string>());
    }
    kernel.released = slots_below(root, "released", kernel.tensors_after);
    if (root.contains("dispatched")) kernel.dispatched = place_at(root["dispatched"]);
    for (const Parsed& part : member(root, "ops")) add_part(part);
    for (const CompiledKernel::Part& part : kernel.parts) {
      const auto overwrites = [](const Parameter& one) { return one.read && one.written; };
      kernel.in_place |= part.op->in_training != nullptr || part.op->is(kCustom | kCollective) ||
                         std::ranges::any_of(part.op->parameters, overwrites);
    }
  }

 private:
  using Code = Instruction::Code;

  void add_place(const Parsed& place) {
    const auto name = field<std::string>(place, "op");
    auto module = field<std::string>(place, "module");
    kernel_.places.push_back(
        {&kernel_.ops.emplace_back(Op{.name = name, .facts = facts_of(without_namespace(name))}),
         module.empty() ? nullptr : std::make_shared<Name>(Name{.text = std::move(module)}),
         field<std::vector<std::string>>(place, "lines")});
  }

  [[nodiscard]] const Place* place_at(const Parsed& number) const {
    return number.is_null() ? nullptr : &kernel_.places[slot_below(number, kernel_.places.size())];
  }

  void add_part(const Parsed& part) {
    CompiledKernel::Part& added = kernel_.parts.emplace_back(
        CompiledKernel::Part{nullptr,
                             &kernel_.places[slot_below(part.at("place"), kernel_.places.size())],
                             {},
                             slots_below(part, "results", kernel_.tensors_after)});
    const std::vector<size_t> writes = slots_below(part, "writes", kernel_.tensors_before);
    kernel_.written.insert(kernel_.written.end(), writes.begin(), writes.end());
    if (part.contains("call") && bind_call(part["call"], added)) return;

    Op& op = kernel_.ops.emplace_back(Op{.name = field<std::string>(part, "name")});
    added.op = &op;
    added.arguments.clear();
    std::map<size_t, size_t> positions;  // by slot
    const auto parameter = [&](size_t slot) -> Parameter& {
      const auto [entry, is_new] = positions.try_emplace(slot, op.parameters.size());
      if (is_new) {
        op.parameters.push_back({.name = "", .read = false});
        added.arguments.push_back({.kind = Template::Kind::tensor, .slot = slot});
      }
      return op.parameters[entry->second];
    };
    for (const size_t slot : slots_below(part, "reads", kernel_.tensors_before))
      parameter(slot).read = true;
    for (const size_t slot : writes) parameter(slot).written = true;
    if (!writes.empty()) op.facts |= kMutates;
    if (!part.contains("formula")) return op.finish();

    if (writes.size() != 1) throw Error("a formula is for one tensor");
    const size_t first_size = op.parameters.size();
    for (size_t slot = 0; slot < kernel_.sizes; ++slot) {
      op.parameters.push_back({.name = "", .read = false});
      added.arguments.push_back({.kind = Template::Kind::size, .slot = slot});
    }
    Formula& formula = read_formula(part["formula"], positions, first_size);
    formula.target = positions.at(writes[0]);
    formula.finish(op.parameters.size());
    op.formula = &formula;
    op.finish();
    if (!formula.only_copies) return;
    op.facts |= kMoves;
    // A library's kernel wants its operand laid out otherwise, and the copy is put down to its op.
    if (added.place->op->is(kMixes | kSoftmax)) op.name = "aten::clone";
  }

  Formula& read_formula(const Parsed& text, const std::map<size_t, size_t>& positions,
                        size_t first_size) {
    Formula& formula = kernel_.formulas.emplace_back();
    std::vector<Instruction>& all = formula.instructions;
    for (const Parsed& one : member(text, "instructions"))
      all.push_back(read_instruction(one, all, positions, first_size));
    formula.result = static_cast<int32_t>(slot_below(member(text, "result"), all.size()));
    if (const auto scatter = text.find("scatter"); scatter != text.end()) {
      formula.scatter = {static_cast<int32_t>(slot_below(member(*scatter, "count"), all.size())),
                         static_cast<int32_t>(slot_below(member(*scatter, "offset"), all.size())),
                         field<bool>(*scatter, "accumulates")};
    }
    return formula;
  }

  /// `[name, place, attribute, operands...]`
  [[nodiscard]] Instruction read_instruction(const Parsed& text,
                                             const std::vector<Instruction>& earlier,
                                             const std::map<size_t, size_t>& positions,
                                             size_t first_size) const {
    constexpr size_t kFirstOperand = 3;
    static const std::map<std::string, std::pair<Code, int>> kCodes{
        {"constant", {Code::constant, 0}}, {"size", {Code::size, 0}},
        {"element", {Code::element, 0}},   {"step", {Code::step, 1}},
        {"load", {Code::load, 1}},         {"where", {Code::where, 3}},
        {"reduce", {Code::reduce, 3}},     {"reorder", {Code::reorder, 1}}};
    const auto name = text.at(0).get<std::string>();
    const Parsed& attribute = text.at(2);
    Instruction result{.code = Code::unknown, .place = place_at(text.at(1))};
    for (size_t i = kFirstOperand; i < text.size(); ++i)
      result.operands.at(i - kFirstOperand) =
          static_cast<int32_t>(slot_below(text[i], earlier.size()));
    int arity = static_cast<int>(text.size() - kFirstOperand);
    if (const auto known = kCodes.find(name); known != kCodes.end()) {
      std::tie(result.code, arity) = known->second;
    } else if (const Function* function = find_function(name)) {
      std::tie(result.code, result.function, arity) =
          std::tuple(Code::apply, function, function->arity);
    }
    if (text.size() != kFirstOperand + arity)
      throw Error(fmt::format("{} takes {} operands", name, arity));
    if (result.code == Code::constant) result.constant = number_of(attribute);
    if (result.code == Code::size)
      result.argument = first_size + slot_below(attribute, kernel_.sizes);
    if (result.code == Code::load) result.argument = positions.at(attribute.get<size_t>());
    if (result.code == Code::reduce) {
      result.function = find_function(attribute.get<std::string>());
      if (result.function == nullptr || earlier[result.operands[2]].code != Code::step)
        throw Error("a reduction needs a function and a step");
    }
    return result;
  }

  /// Returns false if this LibTorch has no such op, or the arguments do not fit it.
  bool bind_call(const Parsed& call, CompiledKernel::Part& part) const {
    const auto handle = c10::Dispatcher::singleton().findSchema(
        {field<std::string>(call, "op"), field<std::string>(call, "overload")});
    if (!handle) return false;
    const Parsed& given = member(call, "arguments");
    for (const c10::Argument& parameter : handle->schema().arguments()) {
      std::optional<Template> argument;
      if (given.contains(parameter.name())) {
        argument = read_argument(given[parameter.name()], parameter.type());
      } else if (const auto& usual = parameter.default_value()) {
        argument = Template{.value = *usual};
      }
      if (!argument) return false;
      part.arguments.push_back(*std::move(argument));
    }
    part.op = &classify(*handle);
    return true;
  }

  [[nodiscard]] std::optional<Template> read_argument(const Parsed& value,
                                                      c10::TypePtr type) const {
    if (const auto optional = type->cast<c10::OptionalType>()) {
      if (value.is_null()) return Template{};
      type = optional->getElementType();
    }
    if (const auto list = type->cast<c10::ListType>())
      return value.is_array() ? read_list(value, list->getElementType()) : std::nullopt;
    if (value.contains("size")) {
      return Template{.kind = Template::Kind::size,
                      .slot = slot_below(value["size"], kernel_.sizes),
                      .type = type->kind() == c10::FloatType::Kind ? nullptr : c10::IntType::get()};
    }
    if (value.contains("tensor"))
      return type->kind() == c10::TensorType::Kind ? read_tensor(value) : std::nullopt;
    const std::optional<c10::IValue> plain = plain_value(value, *type);
    if (!plain || !plain->type()->isSubtypeOf(*type)) return std::nullopt;
    return Template{.value = *plain};
  }

  static std::optional<c10::IValue> plain_value(const Parsed& value, const c10::Type& type) {
    if (value.contains("number")) return number_of(value["number"]);
    if (value.contains("device")) return at::Device(value["device"].get<std::string>());
    if (value.is_boolean()) return value.get<bool>();
    if (value.is_string()) return value.get<std::string>();
    if (value.is_number_integer() && type.kind() != c10::FloatType::Kind)
      return value.get<int64_t>();
    return value.is_number() ? std::optional<c10::IValue>(value.get<double>()) : std::nullopt;
  }

  [[nodiscard]] std::optional<Template> read_list(const Parsed& items,
                                                  const c10::TypePtr& type) const {
    Template list{.kind = Template::Kind::list, .type = type};
    for (const Parsed& item : items) {
      std::optional<Template> one = read_argument(item, type);
      if (!one) return std::nullopt;
      list.items.push_back(*std::move(one));
    }
    return list;
  }

  [[nodiscard]] std::optional<Template> read_tensor(const Parsed& value) const {
    Template tensor{.kind = Template::Kind::tensor,
                    .slot = slot_below(value["tensor"], kernel_.tensors_before)};
    if (!value.contains("view")) return tensor;
    std::optional<Template> view = read_list(value["view"], c10::IntType::get());
    if (!view || view->items.size() % 2 == 0) return std::nullopt;
    tensor.kind = Template::Kind::view;
    tensor.items = std::move(view->items);
    return tensor;
  }

  CompiledKernel& kernel_;
};

}  // namespace

c10::IValue Template::fill(const Bindings& bindings, bool views) const {
  switch (kind) {
    case Kind::value:
      return value;
    case Kind::size:
      return type ? c10::IValue(static_cast<int64_t>(bindings.sizes[slot])) : bindings.sizes[slot];
    case Kind::tensor:
      return bindings.tensors[slot];
    case Kind::list: {
      c10::impl::GenericList list(type);
      for (const Template& item : items) list.push_back(item.fill(bindings, views));
      return list;
    }
    case Kind::view:
      break;
  }
  const at::Tensor& base = bindings.tensors[slot];
  if (!views) return base;
  c10::SmallVector<int64_t, 9> numbers;
  for (const Template& item : items) numbers.push_back(item.fill(bindings).toInt());
  const size_t rank = numbers.size() / 2;
  return over(base.storage(), base.scalar_type(), {numbers.data(), rank},
              {numbers.data() + rank, rank}, base.storage_offset() + numbers.back());
}

const CompiledKernel& CompiledKernel::described_by(std::string_view text) {
  static auto* const known =
      new std::map<std::string, std::unique_ptr<CompiledKernel>, std::less<>>;
  auto kernel = std::make_unique<CompiledKernel>();
  read_json(text, "build the package again",
            [&](const Parsed& root) { const KernelReader reader(*kernel, root); });
  const std::scoped_lock lock(fork_safe_mutex<CompiledKernel>());
  return *known->try_emplace(std::string(text), std::move(kernel)).first->second;
}

}  // namespace halfwatch::detail
