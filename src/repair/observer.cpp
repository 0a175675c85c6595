#include "repair/observer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/atleast_1d.h>
#include <halfwatch/detail/verify.h>

#include <algorithm>

#include "core/summary.h"
#include "remedy/unfused.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

bool is_fp32(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && is_plain(tensor);
}

bool is_other_float(const at::Tensor& tensor) {
  return (tensor.is_floating_point() || tensor.is_complex()) && !is_fp32(tensor);
}

Tensors tensors_in(const c10::IValue& value) {
  Tensors found;
  gather_ivalue(value, found);
  if (!value.isObject()) return found;
  for (const c10::IValue& slot : value.toObjectRef().slots()) gather_ivalue(slot, found);
  return found;
}

/// A trace holds a Python number as a tensor with no dimensions, in fp64 or int64.
std::optional<double> number_of(const c10::IValue& value, bool may_be_number) {
  if (value.isDouble() || value.isInt())
    return may_be_number ? std::optional(value.toScalar().toDouble()) : std::nullopt;
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().dim() != 0)
    return std::nullopt;
  const at::ScalarType dtype = value.toTensor().scalar_type();
  if ((dtype != at::kDouble && dtype != at::kLong) || !is_plain(value.toTensor()))
    return std::nullopt;
  return value.toTensor().item<double>();
}

void note_argument(Facts::Node& node, Facts::Argument& arg, const c10::IValue& value,
                   bool may_be_number) {
  arg.given |= !value.isNone();
  if (const std::optional<double> number = number_of(value, may_be_number)) {
    arg.varies |= arg.number && *arg.number != *number;
    if (!arg.number || std::abs(*number) > std::abs(*arg.number)) arg.number = number;
    return;
  }
  for (const at::Tensor& tensor : tensors_in(value)) {
    arg.tensor = true;
    arg.indices |= is_exact(tensor) && tensor.itemsize() >= 4;
    node.other_floats |= is_other_float(tensor);
    if (is_fp32(tensor)) arg.range.add(tensor);
  }
}

double count(const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); }

void note_work(Facts::Node& node, const Op& op, Arguments args, const at::Tensor& result) {
  Tensors operands;
  for (const c10::IValue& arg : args.slice(op.is(kAddsBias) ? 1 : 0)) gather_ivalue(arg, operands);
  if (operands.size() < 2 || operands[0].numel() == 0 || operands[1].numel() == 0) return;
  const at::Tensor& left = operands[0];
  const at::Tensor& right = operands[1];
  if (op.is(kAttention)) {
    node.work += (count(left) + count(result)) * static_cast<double>(right.size(-2));
    return;
  }
  node.matrix = right.numel();
  if (const double largest = peak(stats(result));
      largest > node.outlier && has_outlier(result, largest))
    node.outlier = largest;
  if (op.is(kConvolves)) {  // a convolution
    node.work += count(result) * count(right) / static_cast<double>(right.size(0));
  } else if (left.dim() > 0) {
    node.work += count(result) * static_cast<double>(left.size(-1));
    node.outer_product = left.size(-1) == 1 || count(result) == count(left) * count(right);
  }
}

void plant(const at::Tensor& tensor, double outlier) {
  const double largest = peak(stats(tensor));
  if (largest == 0 || largest >= outlier) return;
  tensor.copy_(tensor.where(tensor.abs() < largest, tensor * (outlier / largest)));
}

at::Tensor with_few_digits(const at::Tensor& small, const Room& room) {
  return (small / room.margin).to(room.dtype).to(at::kFloat) * room.margin;
}

void flush(const at::Tensor& tensor, const Room& room) {
  tensor.copy_(with_few_digits(tensor, room).where(tensor.abs() < room.least, tensor));
}

/// A short row may be near zero by chance, unless nothing in the tensor can cancel.
void note_rows(Facts::Value& value, const at::Tensor& rows, bool one_sign, double least) {
  constexpr int64_t kShortest = 4;
  if (rows.size(-1) < kShortest && !one_sign) return;
  const at::Tensor sizes = rows.norm(2, -1) / std::sqrt(static_cast<double>(rows.size(-1)));
  value.quietest = std::fmin(value.quietest, stats(sizes).min_abs);
  value.quietest_in_range =
      std::fmin(value.quietest_in_range, stats(sizes.masked_fill(sizes < least, 0)).min_abs);
}

void squeeze(const at::Tensor& tensor, const Room& room) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (peak(stats(tensor)) < room.least) {
    tensor.copy_(with_few_digits(tensor, room));
    return;
  }
  tensor.masked_fill_(tensor > room.most, kInfinity).masked_fill_(tensor < -room.most, -kInfinity);
}

}  // namespace

/// Of normal noise, three quarters are within a factor of 16 of the largest; of the matmul results
/// with T5's outliers, about one in a hundred or fewer.
bool has_outlier(const at::Tensor& tensor, double largest) {
  constexpr double kNear = 16;
  constexpr double kFew = 1.0 / 32;
  const NoHookGuard no_hook;
  return (tensor.abs() > largest / kNear).sum().item<double>() <= kFew * count(tensor);
}

Room::Room(at::ScalarType dtype, double margin_bits)
    : dtype(dtype),
      format(&limits(dtype)),
      margin(std::exp2(margin_bits)),
      most(format->max / margin),
      least(format->min_normal * margin),
      lowest(-format->max / 2) {}

void Spread::add(const at::Tensor& tensor) {
  const Stats seen = stats(tensor);
  min = std::fmin(min, seen.min);
  max = std::fmax(max, seen.max);
  min_abs = std::fmin(min_abs, seen.min_abs);
  if (const double largest = detail::peak(seen); largest > 0)
    faintest = std::min(faintest, largest);
}

void Spread::cover(const Spread& other) {
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  faintest = std::min(faintest, other.faintest);
}

Observer::Observer(const Program& program, const Room& room, Experiment experiment)
    : program_(program), room_(room), experiment_(std::move(experiment)) {
  facts.to_rescale = static_cast<bool>(program.solver);
  facts.values.resize(program.graph.values.size());
  for (const Graph::Node& node : program.graph.nodes)
    facts.nodes.emplace_back().args.resize(node.args.size());
}

void Observer::saw(size_t index, Arguments args, Arguments results) {
  using Kind = Graph::Node::Kind;
  const NoHookGuard no_hook;
  const Graph::Node& node = program_.graph.nodes.at(index);
  Arguments inside;
  if (node.onnx && node.kind == Kind::op) {
    inside = results.slice(node.results.size());
    results = results.slice(0, node.results.size());
  }
  Tensors made;
  for (const c10::IValue& result : results)
    std::ranges::move(tensors_in(result), std::back_inserter(made));
  for (const at::Tensor& tensor : made) {
    if (!is_fp32(tensor)) continue;
    if (const auto outlier = experiment_.planted.find(index); outlier != experiment_.planted.end())
      plant(tensor, outlier->second);
    if (experiment_.squeezed.contains(index)) squeeze(tensor, room_);
    if (experiment_.flushed.contains(index)) flush(tensor, room_);
  }
  if (!experiment_.squeezed.empty() || !experiment_.flushed.empty()) return;

  Facts::Node& seen = facts.nodes[index];
  ++seen.calls;
  // What is stored is judged by the arguments, or a list that grows would be read again and again.
  Tensors given;
  for (const c10::IValue& arg : args) {
    if (node.kind != Kind::view) std::ranges::move(tensors_in(arg), std::back_inserter(given));
  }
  for (size_t i = 0; i < node.results.size(); ++i) {
    Facts::Value& value = facts.values[node.results[i]];
    value.seen = true;
    value.real |=
        std::ranges::any_of(node.kind == Kind::store ? given : tensors_in(results.at(i)), is_fp32);
  }
  if (node.kind == Kind::view || node.only_asks()) return;
  if (node.kind == Kind::weight) {
    if (seen.calls > 1) return;
    note_weights(index, made);
  }

  for (size_t i = 0; i < seen.args.size(); ++i) {
    const bool known = i < node.op->parameters.size();
    if (known && !node.op->parameters[i].read) {
      seen.args[i].given |= !args.at(i).isNone();
      continue;
    }
    // An exported program may give a number where the schema has a tensor.
    const bool may_be_number =
        known && (node.op->parameters[i].number ||
                  (i < 3 && node.op->is(kPointwise) && !node.op->is(kCasts)));
    note_argument(seen, seen.args[i], args.at(i), may_be_number);
  }
  seen.aliases &= !made.empty();
  size_t left = node.op->is(kAuxiliary) ? 1 : made.size();
  for (size_t i = 0; i < results.size(); ++i) {
    for (const at::Tensor& tensor : tensors_in(results[i])) {
      if (left == 0) break;
      --left;
      const bool aliases = is_view(*node.op, args, tensor);
      seen.aliases &= aliases;
      seen.other_floats |= is_other_float(tensor);
      if (is_fp32(tensor) && !aliases) note_result(index, i, tensor);
    }
  }
  for (const c10::IValue& value : inside)
    seen.inner = std::max(seen.inner, peak(stats(value.toTensor())));
  if (made.empty() || !is_fp32(made[0])) return;
  if (node.op->is(kMixes | kAttention)) note_work(seen, *node.op, args, made[0]);
  seen.inner = std::max(seen.inner, peak_inside(*node.op, args, made[0]));
}

void Observer::note_result(size_t index, size_t ordinal, const at::Tensor& tensor) {
  const Graph::Node& node = program_.graph.nodes[index];
  Spread& range = facts.nodes[index].result;
  if (!facts.to_rescale || ordinal >= node.results.size()) return range.add(tensor);
  Spread own;
  own.add(tensor);
  range.cover(own);
  range.min_abs = std::min(range.min_abs, own.min_abs);
  Facts::Value& value = facts.values[node.results[ordinal]];
  value.range.cover(own);
  if (own.peak() == 0) return;
  const bool is_filter = node.kind == Graph::Node::Kind::weight && tensor.dim() > 2;
  note_rows(value, is_filter ? tensor.flatten(1) : at::atleast_1d(tensor), own.min == 0,
            room_.least);
}

void Observer::note_weights(size_t index, const Tensors& tensors) {
  const size_t value = program_.graph.nodes[index].results.at(0);
  for (const at::Tensor& tensor : tensors) {
    if (!is_fp32(tensor) || tensor.numel() == 0) continue;
    const auto [first, added] = weights_.try_emplace(tensor.const_data_ptr(), value);
    if (added) facts.nodes[index].weights += tensor.numel();
    if (first->second != value) facts.ties.emplace_back(first->second, value);
  }
}

}  // namespace halfwatch::detail
