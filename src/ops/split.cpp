#include "ops/split.h"

#include <algorithm>
#include <numeric>

#include "ops/model.h"

namespace halfwatch::detail {

int64_t size_of(const Axes& axes) {
  int64_t size = 1;
  for (const Axis& axis : axes) size *= axis.size;
  return size;
}

Axes axes_of(const Operand& tensor, int64_t begin, int64_t end) {
  Axes axes;
  for (int64_t d = begin; d < end; ++d) axes.push_back({tensor.shape[d], d});
  return axes;
}

Axes aligned(Axes axes, const Operand& operand, int64_t shift) {
  for (Axis& axis : axes) {
    axis.dim -= shift;
    if (axis.dim < 0 || axis.dim >= operand.rank() || operand.shape[axis.dim] == 1)
      axis.dim = Axis::kBroadcast;
  }
  return axes;
}

Axes join(std::initializer_list<Axes> lists) {
  Axes all;
  for (const Axes& axes : lists) all.append(axes.begin(), axes.end());
  return all;
}

Cut uncut(const Operand& tensor, int64_t parts) {
  return {nowhere(parts), axes_of(tensor, 0, tensor.rank()), /*shared=*/true};
}

Cut by_dim(const Operand& tensor, int64_t dim) {
  return {axes_of(tensor, dim, dim + 1),
          join({axes_of(tensor, 0, dim), axes_of(tensor, dim + 1, tensor.rank())})};
}

int64_t block_width(int64_t columns, int64_t depth, int64_t tile) {
  // A deep block is larger, since a narrow one wastes most of each cache line.
  int64_t width = std::max(tile / depth, std::min<int64_t>(8 * tile / depth, 16));
  width = std::clamp<int64_t>(width, 1, columns);
  while (columns % width != 0) --width;
  return width;
}

Split unsplit(const OpCall& call) {
  Split whole(uncut(call.output));
  for (const Operand* input : call.inputs) whole.inputs.push_back(uncut(*input));
  return whole;
}

std::optional<Split> by_element(const OpCall& call) {
  const Op& op = call.op;
  const Operand& output = call.output;
  if (!op.is(kPointwise) || call.inputs.empty()) return std::nullopt;
  Split split(uncut(output).by_element());
  for (const Operand* input : call.inputs) {
    if (!feeds(op, call.args, *input, output)) {
      split.inputs.emplace_back();
    } else if (input->shape.empty() || op.parameters[input->position].name == "scalars") {
      split.inputs.push_back(uncut(*input, split.parts));
    } else {
      split.inputs.push_back(
          {aligned(split.output.parts, *input, output.rank() - input->rank()), {}});
    }
  }
  split.by_item = op.is(kForeach);
  if (!split.by_item) return split;
  split.adapt = [&op, item = output.position](auto& args, auto /*parts*/) {
    for (size_t i = 0; i < args.size(); ++i) {
      if (args[i].isList()) {
        c10::impl::GenericList one(args[i].toList().elementType());
        one.push_back(args[i].toListRef()[item]);
        args[i] = one;
      } else if (op.parameters[i].name == "scalars" && args[i].isTensor()) {
        args[i] = args[i].toTensor().narrow(0, item, 1);
      }
    }
  };
  return split;
}

std::optional<Split> along_dim(const OpCall& call, bool listed) {
  const c10::IValue& named = call.argument("dim");
  std::vector<int64_t> dims = named.isIntList() ? named.toIntVector() : std::vector<int64_t>();
  if (named.isInt()) dims = {named.toInt()};
  if (dims.empty() || call.inputs.empty() || call.inputs[0]->shape.empty()) return std::nullopt;
  const int64_t rank = call.inputs[0]->rank();
  for (int64_t& dim : dims) dim = (dim + rank) % rank;
  const auto cut = [&](const Operand& tensor) {
    Cut result;
    for (const Axis& axis : axes_of(tensor, 0, tensor.rank())) {
      const bool along = tensor.rank() >= rank && std::ranges::count(dims, axis.dim) > 0;
      (along ? result.inner : result.parts).push_back(axis);
    }
    return result;
  };
  Split split(cut(call.output));
  for (const Operand* input : call.inputs) {
    const bool places = listed && !input->floating() && input->position > 0;
    split.inputs.push_back(places ? uncut(*input, split.parts) : cut(*input));
    if (!places && (input->rank() != rank || size_of(split.inputs.back().parts) != split.parts))
      return std::nullopt;
  }
  std::vector<int64_t> inner(split.inputs[0].inner.size());
  std::iota(inner.begin(), inner.end(), 1);
  split.adapt = [&op = call.op, inner, each = split.output.inner_size()](auto& args, auto parts) {
    c10::IValue& dim = args[op.find("dim").value()];
    dim = dim.isInt() ? c10::IValue(1) : c10::IValue(inner);
    if (const auto sizes = op.find("input_sizes"))
      args[*sizes] = std::vector{std::ssize(parts), each};
  };
  return split;
}

std::optional<Split> by_leading_dims(const OpCall& call, int64_t count) {
  if (call.inputs.empty() || call.op.is(kMutates) || call.output.rank() != call.inputs[0]->rank())
    return std::nullopt;
  const auto cut = [&](const Operand& tensor) {
    return Cut{axes_of(tensor, 0, count), axes_of(tensor, count, tensor.rank())};
  };
  Split split(cut(call.output));
  for (const Operand* input : call.inputs)
    split.inputs.push_back(input == call.inputs[0] ? cut(*input) : uncut(*input, split.parts));
  return split;
}

Split folded(const OpCall& call, Split coarse) {
  if (call.inputs.size() != 1 || coarse.output.inner_size() != 1) return coarse;
  coarse.way = Split::Way::folded;
  coarse.adapt = [place = call.op.find("dim")](auto& args, auto /*parts*/) {
    if (!place || args[*place].isNone()) return;
    args[*place] = args[*place].isInt() ? c10::IValue(0) : c10::IValue(std::vector<int64_t>{0});
  };
  return coarse;
}

std::optional<Split> by_whole_channel(const OpCall& call) {
  if (call.inputs.empty() || call.inputs[0]->rank() < 2 || call.output.numel == 0)
    return std::nullopt;
  const auto cut = [](const Operand& tensor) { return by_dim(tensor, tensor.rank() > 1 ? 1 : 0); };
  Split split(cut(call.output));
  std::vector<size_t> images;
  for (const Operand* input : call.inputs) {
    split.inputs.push_back(input->numel > 0 ? cut(*input) : uncut(*input, split.parts));
    if (input->rank() > 1) images.push_back(input->position);
  }
  split.adapt = [images](auto& args, auto /*parts*/) {
    for (const size_t i : images) args[i] = args[i].toTensor().unsqueeze(0).contiguous();
  };
  return split;
}

std::optional<Split> by_channel(const OpCall& call) {
  const Operand& output = call.output;
  if (call.op.is(kMutates) || call.inputs.empty()) return std::nullopt;
  const auto named = call.op.find("num_groups");
  const int64_t groups = named ? call.args[*named].toInt() : output.shape[1];
  const int64_t width = output.shape[1] / groups;
  const auto cut = [&](const Operand& tensor) {
    if (tensor.rank() == 1)
      return Cut{join({{{groups, 0, width}}, nowhere(output.shape[0])}), {{width, 0}}, true};
    return Cut{join({{{groups, 1, width}}, axes_of(tensor, 0, 1)}),
               join({{{width, 1}}, axes_of(tensor, 2, tensor.rank())})};
  };
  Split split(cut(output));
  split.group = output.shape[0];
  for (const Operand* input : call.inputs) split.inputs.push_back(cut(*input));
  if (named) split.adapt = [place = *named](auto& args, auto /*parts*/) { args[place] = 1; };
  return split;
}

}  // namespace halfwatch::detail
