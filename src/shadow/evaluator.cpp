#include "shadow/evaluator.h"

#include <algorithm>
#include <numeric>

#include "scan/tensor.h"
#include "shadow/elements.h"

namespace halfwatch::detail {
namespace {

using Code = Instruction::Code;

/// The columns of this many lanes stay in a cache.
constexpr int64_t kLanes = 2048;
constexpr size_t kMostReduced = size_t{1} << 18;

/// Where a copy of the value, which may be laid out otherwise, has the element at that offset.
int64_t offset_in_copy(const Value& value, const at::Tensor& copy, int64_t offset,
                       std::span<const size_t> widest_first) {
  int64_t found = copy.storage_offset();
  for (const size_t dim : widest_first) {
    const int64_t stride = value.strides[dim];
    const int64_t index = stride > 0 ? std::min(offset / stride, value.shape[dim] - 1) : 0;
    offset -= index * stride;
    found += index * copy.stride(static_cast<int64_t>(dim));
  }
  return found;
}

double start_of(const Function& function) {
  switch (function.shape) {
    case Function::Shape::multiply:
      return 1;
    case Function::Shape::lesser:
      return HUGE_VAL;
    case Function::Shape::greater:
      return -HUGE_VAL;
    default:
      return 0;
  }
}

}  // namespace

Evaluator::Evaluator(const Step& step, const Value& output, Fetch fetch, const Limits* limit)
    : step_(step),
      formula_(*step.op->formula),
      output_(output),
      fetch_(std::move(fetch)),
      limit_(limit) {}

Evaluator::Lanes Evaluator::lanes_for(Column elements) const {
  Lanes lanes{elements.size(), std::vector<Column>(formula_.instructions.size())};
  const auto element = std::ranges::find(formula_.instructions, Code::element, &Instruction::code);
  if (element != formula_.instructions.end())
    lanes.columns[element - formula_.instructions.begin()] = std::move(elements);
  return lanes;
}

const Evaluator::Column& Evaluator::column(int32_t number, Lanes& lanes) {
  Column& found = lanes.columns[number];
  if (found.empty()) found = compute(formula_.instructions[number], lanes);
  return found;
}

int64_t Evaluator::count_of(int32_t number) const {
  const Instruction& count = formula_.instructions[number];
  return static_cast<int64_t>(count.code == Code::size ? step_.args[count.argument].toDouble()
                                                       : count.constant);
}

double Evaluator::widened(double limit) const {
  if (limit_ == nullptr) return limit;
  for (const Limits* format : {&limits(Format::fp16), &limits(Format::bf16), limit_}) {
    const double share = std::abs(limit) / format->max;
    if (share >= kAtLimit && share <= kSaturation) return limit * kWiden;
  }
  return limit;
}

Evaluator::Column Evaluator::compute(const Instruction& instruction, Lanes& lanes) {
  const auto [first, second, third] = instruction.operands;
  Column values(lanes.count);
  switch (instruction.code) {
    case Code::constant:
      std::ranges::fill(values, instruction.constant <= -kMaskMagnitude
                                    ? widened(instruction.constant)
                                    : instruction.constant);
      return values;
    case Code::size:
      std::ranges::fill(values, step_.args[instruction.argument].toDouble());
      return values;
    case Code::load:
      return load(instruction.argument, column(first, lanes));
    case Code::reduce:
      return reduce(instruction, lanes);
    case Code::where: {
      const Column& condition = column(first, lanes);
      const Column& yes = column(second, lanes);
      const Column& no = column(third, lanes);
      for (size_t i = 0; i < values.size(); ++i) values[i] = condition[i] != 0 ? yes[i] : no[i];
      return values;
    }
    case Code::apply:
      break;
    default:
      throw Error("a kernel's description has a term that depends on more than its key");
  }
  const Function& function = *instruction.function;
  const int32_t last = instruction.operands[function.arity - 1];
  const Column& a = column(first, lanes);
  const Column& b = column(last, lanes);
  const bool clamps =
      function.handling.any(Handling::clamps) && formula_.instructions[last].literal;
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = function.apply(a[i], clamps ? widened(b[i]) : b[i]);
  return values;
}

Evaluator::Column Evaluator::load(size_t argument, const Column& offsets) {
  Column values(offsets.size());
  const auto* input = std::ranges::find(step_.inputs, argument, &Value::position);
  if (input == step_.inputs.end()) return values;  // it has no elements
  int64_t last = 0;
  for (size_t dim = 0; dim < input->shape.size(); ++dim)
    last += (input->shape[dim] - 1) * input->strides[dim];
  const at::Tensor& tensor = fetch_(*input);
  const bool same_layout = tensor.strides().equals(input->strides);
  std::vector<size_t> dims(input->shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::sort(dims, std::greater(), [&](size_t dim) { return input->strides[dim]; });
  std::vector<int64_t> in_storage(offsets.size());
  std::vector<int64_t> in_tensor(offsets.size());
  for (size_t i = 0; i < offsets.size(); ++i) {
    // An offset that lies outside belongs to a branch that is not taken, such as padding.
    const auto offset = static_cast<int64_t>(std::fmin(std::fmax(offsets[i], 0), last));
    in_storage[i] = input->offset + offset;
    in_tensor[i] = same_layout ? tensor.storage_offset() + offset
                               : offset_in_copy(*input, tensor, offset, dims);
  }
  gather(tensor, in_tensor, values.data());
  const Column held = values;
  const size_t place = input - step_.inputs.begin();
  if (!correct_.empty() && correct_[place]) corrected_ |= correct_[place](in_storage, values);
  for (size_t i = 0; input->mask && i < values.size(); ++i) {
    if (values[i] == held[i] && values[i] < 0) values[i] = widened(values[i]);
  }
  return values;
}

template <class Visit>
void Evaluator::for_terms(const Instruction& reduction, std::span<const double> keys,
                          const Visit& visit) {
  const auto [term, key, step] = reduction.operands;
  const int64_t count = count_of(formula_.instructions[step].operands[0]);
  const int64_t all = count * std::ssize(keys);
  for (int64_t begin = 0; begin < all; begin += kLanes) {
    Lanes lanes{static_cast<size_t>(std::min(kLanes, all - begin)),
                std::vector<Column>(formula_.instructions.size())};
    for (int64_t i = begin; i < std::min(begin + kLanes, all); ++i) {
      lanes.columns[key].push_back(keys[i / count]);
      lanes.columns[step].push_back(static_cast<double>(i % count));
    }
    if (!visit(lanes, column(term, lanes))) return;
  }
}

Evaluator::Column Evaluator::reduce(const Instruction& instruction, Lanes& lanes) {
  const int32_t key = instruction.operands[1];
  Column values = column(key, lanes);
  auto& results = reduced_[&instruction];
  if (results.size() > kMostReduced) results.clear();
  Column missing;
  for (const double one : values) {
    if (results.emplace(one, start_of(*instruction.function)).second) missing.push_back(one);
  }
  for_terms(instruction, missing, [&](const Lanes& inner, const Column& terms) {
    const Column& keys = inner.columns[key];
    double* result = nullptr;
    for (size_t i = 0; i < terms.size(); ++i) {
      if (i == 0 || keys[i] != keys[i - 1]) result = &results[keys[i]];
      *result = instruction.function->apply(*result, terms[i]);
    }
    return true;
  });
  for (double& value : values) value = results[value];
  return values;
}

Evaluator::Column Evaluator::at_points(int32_t number, const Column& points) {
  Column values;
  for (int64_t begin = 0; begin < std::ssize(points); begin += kLanes) {
    Lanes lanes = lanes_for(
        {points.begin() + begin, points.begin() + std::min(begin + kLanes, std::ssize(points))});
    const Column& some = column(number, lanes);
    values.insert(values.end(), some.begin(), some.end());
  }
  return values;
}

std::span<const Evaluator::Write> Evaluator::writes_to(int64_t offset) {
  if (!writes_) {
    const Formula::Scatter& scatter = formula_.scatter.value();
    Column points(count_of(scatter.count));
    std::iota(points.begin(), points.end(), 0.0);
    std::vector<Write> writes;
    for (const double target : at_points(scatter.offset, points))
      writes.emplace_back(std::abs(target) < 0x1p62 ? target : -1, writes.size());
    std::ranges::sort(writes);
    writes_ = std::move(writes);
  }
  return std::ranges::equal_range(*writes_, offset - output_.offset, {}, &Write::first);
}

Evaluator::Column Evaluator::scattered(std::span<const int64_t> offsets,
                                       std::span<const double> actual) {
  const bool accumulates = formula_.scatter.value().accumulates;
  Column values(actual.begin(), actual.end());
  if (accumulates) {
    for (size_t i = 0; i < offsets.size(); ++i) values[i] = offsets[i] - output_.offset;
    values = load(formula_.target, values);
  } else if (!correct_.empty()) {  // what is not written is as it was
    const auto* target = std::ranges::find(step_.inputs, formula_.target, &Value::position);
    if (target != step_.inputs.end() && correct_[target - step_.inputs.begin()])
      corrected_ |= correct_[target - step_.inputs.begin()](offsets, values);
  }
  Column points;
  std::vector<size_t> owners;
  for (size_t i = 0; i < offsets.size(); ++i) {
    for (const auto& [offset, point] : writes_to(offsets[i])) {
      points.push_back(static_cast<double>(point));
      owners.push_back(i);
    }
  }
  const Column written = at_points(formula_.result, points);
  for (size_t i = 0; i < written.size(); ++i)
    values[owners[i]] = accumulates ? values[owners[i]] + written[i] : written[i];
  return values;
}

std::vector<double> Evaluator::run(std::span<const int64_t> offsets, std::span<const double> actual,
                                   std::span<const Correction> correct) {
  correct_ = correct;
  if (formula_.scatter) return scattered(offsets, actual);
  Column elements(offsets.size());
  for (size_t i = 0; i < offsets.size(); ++i) elements[i] = offsets[i] - output_.offset;
  return at_points(formula_.result, elements);
}

const Place* Evaluator::trace_back(int32_t number, Lanes& lanes, size_t lane,
                                   c10::function_ref<bool(double)> wrong) {
  const Instruction& instruction = formula_.instructions[number];
  if (instruction.value_operands() == 0) return nullptr;
  const Place* earlier = nullptr;
  if (instruction.code == Code::reduce) {
    const double key = column(instruction.operands[1], lanes)[lane];
    for_terms(instruction, {&key, 1}, [&](Lanes& inner, const Column& terms) {
      const auto found = std::ranges::find_if(terms, wrong);
      if (found != terms.end())
        earlier = trace_back(instruction.operands[0], inner, found - terms.begin(), wrong);
      return found == terms.end();
    });
  } else {
    std::span<const int32_t> operands(instruction.operands.data(), instruction.value_operands());
    if (instruction.code == Code::where)
      operands = operands.subspan(column(operands[0], lanes)[lane] != 0 ? 1 : 2, 1);
    const auto found = std::ranges::find_if(
        operands, [&](int32_t operand) { return wrong(column(operand, lanes)[lane]); });
    if (found != operands.end()) earlier = trace_back(*found, lanes, lane, wrong);
  }
  return earlier != nullptr ? earlier : instruction.place;
}

const Place* Evaluator::origin_of(int64_t offset, c10::function_ref<bool(double)> wrong) {
  correct_ = {};
  int64_t element = offset - output_.offset;
  if (formula_.scatter) {
    const std::span<const Write> writes = writes_to(offset);
    if (writes.empty()) return nullptr;
    element = writes.back().second;
  }
  Lanes lanes = lanes_for({static_cast<double>(element)});
  column(formula_.result, lanes);
  // The result itself need not be wrong in fp64, if a value on the way to it is.
  for (int32_t number = formula_.result; number >= 0; --number) {
    const Column& values = lanes.columns[number];
    if (formula_.instructions[number].place != nullptr && !values.empty() && wrong(values[0]))
      return trace_back(number, lanes, 0, wrong);
  }
  return nullptr;
}

}  // namespace halfwatch::detail
