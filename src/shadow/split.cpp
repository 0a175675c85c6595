#include "shadow/split.h"

#include <algorithm>

namespace halfwatch::detail {
namespace {

using Attempt = std::optional<Split>;

int64_t rank(const Value& value) { return std::ssize(value.shape); }

int64_t size_of(const Axes& axes) {
  int64_t size = 1;
  for (const Axis& axis : axes) size *= axis.size;
  return size;
}

/// Dimensions [begin, end) of a tensor.
Axes own(const Value& value, int64_t begin, int64_t end) {
  Axes axes;
  for (int64_t d = begin; d < end; ++d) axes.push_back({value.shape[d], d});
  return axes;
}

/// The output's axes as an operand has them, whose dimensions are `shift` further to the left.
Axes aligned(Axes axes, const Value& operand, int64_t shift) {
  for (Axis& axis : axes) {
    axis.dim -= shift;
    if (axis.dim < 0 || axis.dim >= rank(operand) || operand.shape[axis.dim] == 1)
      axis.dim = Axis::kBroadcast;
  }
  return axes;
}

Axes nowhere(int64_t size) { return {{size, Axis::kBroadcast}}; }

Axes join(std::initializer_list<Axes> lists) {
  Axes all;
  for (const Axes& axes : lists) all.append(axes.begin(), axes.end());
  return all;
}

Cut for_all_parts(const Value& value, int64_t parts) {
  return {nowhere(parts), own(value, 0, rank(value)), /*shared=*/true};
}

Split starting_with(Cut output) {
  const int64_t parts = size_of(output.parts);
  return {.parts = parts, .group = parts, .inputs = {}, .output = std::move(output)};
}

Attempt by_element(const Step& step, const Value& output) {
  Split split = starting_with({own(output, 0, rank(output)), {}});
  const bool copy = (step.recorded || step.op->is(kKeepsOrder)) && step.inputs.size() == 1;
  if (!copy && (!step.op->is(kPointwise) || step.inputs.empty())) return std::nullopt;
  if (copy) split.call = Split::Call::none;
  for (const Value& input : step.inputs) {
    if (!step.feeds(input, output)) {
      split.inputs.emplace_back();
    } else if (copy && input.numel == output.numel) {
      split.inputs.push_back({own(input, 0, rank(input)), {}});
    } else if (!copy &&
               (input.shape.empty() || step.op->parameters[input.position].name == "scalars")) {
      split.inputs.push_back(for_all_parts(input, split.parts));
    } else {
      split.inputs.push_back({aligned(split.output.parts, input, rank(output) - rank(input)), {}});
    }
  }
  return split;
}

Attempt along_dim(const Step& step, const Value& output) {
  const auto place = step.op->find("dim");
  if (!step.op->is(kAlongDim) || !place || step.inputs.empty()) return std::nullopt;
  const c10::IValue& named = step.args[*place];
  const Value& first = step.inputs[0];
  std::vector<int64_t> dims = named.isIntList() ? named.toIntVector() : std::vector<int64_t>();
  if (named.isInt()) dims = {named.toInt()};
  if (dims.empty() || first.shape.empty()) return std::nullopt;
  for (int64_t& dim : dims) dim = (dim + rank(first)) % rank(first);
  const auto cut = [&](const Value& value) {
    if (rank(value) < rank(first)) return Cut{own(value, 0, rank(value)), {}};  // it was reduced
    Cut result;
    for (const Axis& axis : own(value, 0, rank(value)))
      (std::ranges::count(dims, axis.dim) > 0 ? result.inner : result.parts).push_back(axis);
    return result;
  };
  Split split = starting_with(cut(output));
  split.call = Split::Call::along_dim;
  for (const Value& input : step.inputs) {
    const bool index_list =
        !input.floating() && step.op->short_name() == "index_select" && input.position > 0;
    split.inputs.push_back(index_list ? for_all_parts(input, split.parts) : cut(input));
    if (!index_list &&
        (rank(input) != rank(first) || size_of(split.inputs.back().parts) != split.parts))
      return std::nullopt;
  }
  return split;
}

/// The parts are the rows of each sample.
Attempt by_window(const Step& step, const Value& output, int64_t tile) {
  const Op& op = *step.op;
  if (!op.is(kPerSample) || !op.is(kMixes) || step.inputs.size() < 2) return std::nullopt;
  const Value& image = step.inputs[0];
  const Value& weight = step.inputs[1];
  const auto transposed = op.find("transposed");
  const auto first = [&](const char* name) {
    return step.args[op.find(name).value()].toIntVector().at(0);
  };
  if (rank(image) != rank(weight) || (image.numel + output.numel) / image.shape[0] <= tile ||
      (transposed ? step.args[*transposed].toBool() : op.find("output_padding").has_value()) ||
      step.args[op.find("padding").value()].isString()) {
    return std::nullopt;
  }
  const auto cut = [&](const Value& value) {
    return Cut{join({own(value, 0, 1), own(value, 2, 3)}),
               join({own(value, 1, 2), nowhere(1), own(value, 3, rank(value))})};
  };
  Split split = starting_with(cut(output));
  split.window = {first("stride"), first("padding"), first("dilation") * (weight.shape[2] - 1) + 1,
                  image.shape[2], output.shape[2]};
  for (const Value& input : step.inputs)
    split.inputs.push_back(&input == &image ? cut(input) : for_all_parts(input, split.parts));
  split.scratch = split.output.inner_size() / output.shape[1] * weight.numel / weight.shape[0] +
                  4 * split.window->taps * split.inputs[0].inner_size();
  return split;
}

/// By the leading letters of the output, as long as each operand starts with all or has none.
Attempt by_einsum_batch(const Step& step, const Value& output) {
  const std::optional<Equation> equation = equation_of(step);
  if (!equation) return std::nullopt;
  const auto splits_on = [&](std::string_view letters) {
    return letters.find('.') == std::string::npos &&
           std::ranges::all_of(equation->inputs, [&](const std::string& input) {
             return input.find_first_of(letters, input.starts_with(letters) ? letters.size() : 0) ==
                    std::string::npos;
           });
  };
  auto leading = std::ssize(equation->output);
  while (leading > 0 && !splits_on(equation->output.substr(0, leading))) --leading;
  if (leading == 0) return std::nullopt;
  const auto cut = [&](const Value& value) {
    return Cut{aligned(own(output, 0, leading), value, 0),
               join({Axes(leading - 1, nowhere(1)[0]), own(value, leading, rank(value))})};
  };
  Split split = starting_with(cut(output));
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    const bool has = equation->inputs[i].starts_with(equation->output[0]);
    split.inputs.push_back(has ? cut(step.inputs[i]) : for_all_parts(step.inputs[i], split.parts));
  }
  return split;
}

/// Pooling and norms of images. The parts are the samples of each group of channels.
Attempt by_channel(const Step& step, const Value& output) {
  const Op& op = *step.op;
  if (!op.is(kPerSample) || op.is(kMixes | kMutates) || step.inputs.empty() ||
      (!op.is(kNormalizes) && rank(output) != 4)) {
    return std::nullopt;
  }
  const auto named = op.find("num_groups");
  const int64_t groups = named ? step.args[*named].toInt() : output.shape[1];
  const int64_t width = output.shape[1] / groups;
  const auto cut = [&](const Value& value) {
    if (rank(value) == 1)
      return Cut{join({{{groups, 0, width}}, nowhere(output.shape[0])}), {{width, 0}}, true};
    return Cut{join({{{groups, 1, width}}, own(value, 0, 1)}),
               join({{{width, 1}}, own(value, 2, rank(value))})};
  };
  Split split = starting_with(cut(output));
  split.group = output.shape[0];
  split.call = Split::Call::channels;
  for (const Value& input : step.inputs) split.inputs.push_back(cut(input));
  return split;
}

/// Whether the output's elements are the operands', and their values do not decide which.
bool only_moves(const Step& step, const Value& output) {
  const Op& op = *step.op;
  const auto accumulate = op.find("accumulate");
  if (!op.is(kCopies) || op.is(kCasts | kByValue | kForeach) || op.find("reduce") ||
      (accumulate && step.args[*accumulate].toBool())) {
    return false;
  }
  return output.floating() && std::ranges::all_of(step.float_inputs(), [&](const Value& input) {
           return c10::promoteTypes(input.dtype, output.dtype) == output.dtype;
         });
}

bool folds(const Step& step, const Value& output) {
  const auto order = step.op->find(step.op->short_name() == "norm" ? "p" : "ord");
  const bool counts =
      order && step.args[*order].isScalar() && step.args[*order].toScalar().equal(0);
  return step.op->is(kFolds) && step.inputs.size() == 1 && output.position == 0 && !counts;
}

/// Norms and padding by row, and convolutions and the like by sample.
Attempt by_leading_dims(const Step& step, const Value& output) {
  if (step.inputs.empty() || step.op->is(kMutates)) return std::nullopt;
  const Value& first = step.inputs[0];
  const auto normalized =
      step.op->is(kNormalizes) ? step.op->find("normalized_shape") : std::nullopt;
  const auto mode = step.op->find("mode");
  const auto padded = step.op->is(kMoves) && (!mode || step.args[*mode] == c10::IValue("constant"))
                          ? step.op->find("pad")
                          : std::nullopt;
  const bool per_sample = step.op->is(kPerSample);
  if (!per_sample && !normalized && !padded) return std::nullopt;
  const bool convolves = per_sample && step.op->is(kMixes) && step.inputs.size() > 1;
  if (rank(output) != rank(first) || (convolves && rank(step.inputs[1]) != rank(first)))
    return std::nullopt;
  const auto listed = [&](size_t place) { return std::ssize(step.args[place].toListRef()); };
  const int64_t leading =
      per_sample ? 1 : rank(first) - (normalized ? listed(*normalized) : listed(*padded) / 2);
  const auto cut = [&](const Value& value) {
    return Cut{own(value, 0, leading), own(value, leading, rank(value))};
  };
  Split split = starting_with(cut(output));
  for (const Value& input : step.inputs)
    split.inputs.push_back(&input == &first ? cut(input) : for_all_parts(input, split.parts));
  if (convolves) {  // the kernels for fp64 unfold their input
    const Value& weight = step.inputs[1];
    split.scratch = split.output.inner_size() / output.shape[1] * weight.numel / weight.shape[0];
  }
  return split;
}

/// The parts are the rows of each block of columns of each matrix.
Attempt by_matrix_row(const Step& step, const Value& output, int64_t tile) {
  if (!step.op->is(kMatmul)) return std::nullopt;
  const bool linear = step.op->short_name() == "linear";
  const size_t first = step.op->is(kAddsBias) ? 1 : 0;
  if (step.inputs.size() < first + 2) return std::nullopt;
  const Value& left = step.inputs[first];
  const Value& right = step.inputs[first + 1];
  if (left.position != first || rank(right) < 2) return std::nullopt;

  const int64_t last = rank(output) - 1;
  const int64_t depth = left.shape.back();
  const int64_t columns = output.shape[last];
  int64_t width = std::clamp<int64_t>(tile / depth, 1, columns);
  while (columns % width != 0) --width;
  const auto blocks = [&](int64_t dim) { return Axes{{columns / width, dim, width}}; };
  const int64_t batch_rank = rank(right) == 2 ? 0 : last - (rank(left) > 1 ? 1 : 0);
  const Axes batch = own(output, 0, batch_rank);
  const Axes rows = own(output, batch_rank, last);

  Split split = starting_with({join({batch, blocks(last), rows}), {{width, last}}});
  split.group = size_of(rows);
  split.leading = step.op->short_name().find("bmm") != std::string_view::npos ? 1 : 0;
  for (const Value& input : step.inputs) {
    const int64_t end = rank(input) - 1;
    const int64_t shift = last - end;
    if (&input == &left) {
      split.inputs.push_back({join({aligned(batch, input, rank(left) > 1 ? shift : batch_rank),
                                    nowhere(columns / width), aligned(rows, input, shift)}),
                              {{depth, end}}});
    } else if (&input == &right) {
      const int64_t across = linear ? 0 : end;
      split.inputs.push_back(
          {join({aligned(batch, input, batch_rank - (end - 1)), blocks(across),
                 nowhere(split.group)}),
           linear ? Axes{{width, 0}, {depth, 1}} : Axes{{depth, end - 1}, {width, end}},
           /*shared=*/true});
    } else {  // a bias
      split.inputs.push_back(
          {aligned(split.output.parts, input, shift), aligned(split.output.inner, input, shift)});
    }
  }
  return split;
}

Attempt by_query(const Step& step, const Value& output) {
  if (!step.op->is(kAttention) || step.inputs.size() < 3) return std::nullopt;
  const int64_t last = rank(output) - 1;
  const Value& key = step.inputs[1];
  const int64_t keys = key.shape[rank(key) - 2];
  Split split = starting_with({own(output, 0, last), own(output, last, last + 1)});
  split.group = output.shape[last - 1];
  split.call = Split::Call::attention;
  split.leading = 2;
  split.scratch = 4 * keys;
  for (const Value& input : step.inputs) {
    const int64_t end = rank(input) - 1;
    const int64_t shift = last - end;
    Axes heads = aligned(own(output, 0, last - 1), input, shift);
    if (!heads.empty() && heads.back().dim != Axis::kBroadcast) {  // queries may share their keys
      const int64_t sharing = heads.back().size / input.shape[heads.back().dim];
      heads.back().size /= sharing;
      heads.push_back({sharing, Axis::kBroadcast});
    }
    if (input.position == 1 || input.position == 2) {
      split.inputs.push_back(
          {join({heads, nowhere(split.group)}), own(input, end - 1, end + 1), /*shared=*/true});
    } else {
      const Axes inner{{input.position == 0 ? input.shape[end] : keys, last}};
      split.inputs.push_back({join({heads, aligned(own(output, last - 1, last), input, shift)}),
                              aligned(inner, input, shift)});
    }
  }
  return split;
}

}  // namespace

std::optional<Equation> equation_of(const Step& step) {
  if (step.op->short_name() != "einsum") return std::nullopt;
  std::string text = step.args[0].toStringRef();
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  if (arrow == std::string::npos) return std::nullopt;
  Equation equation{{}, text.substr(arrow + 2)};
  for (const auto input : std::views::split(std::string_view(text).substr(0, arrow), ','))
    equation.inputs.emplace_back(input.begin(), input.end());
  return equation.inputs.size() == step.inputs.size() ? std::optional(equation) : std::nullopt;
}

int64_t Cut::inner_size() const { return size_of(inner); }

Cut Cut::by_element() const { return {join({parts, inner}), {}}; }

Cut uncut(const Value& value) { return for_all_parts(value, 1); }

Split split(const Step& step, const Value& output, int64_t tile) {
  Attempt found = along_dim(step, output);
  if (!found) found = by_element(step, output);
  if (!found) found = by_window(step, output, tile);
  if (!found) found = by_einsum_batch(step, output);
  if (!found) found = by_leading_dims(step, output);
  if (!found) found = by_matrix_row(step, output, tile);
  if (!found) found = by_query(step, output);
  return found ? *std::move(found) : unsplit(step, output);
}

Split split_further(const Step& step, const Value& output, Split coarse) {
  if (Attempt found = by_channel(step, output)) return *std::move(found);
  if (only_moves(step, output)) {
    Split moved = starting_with(uncut(output).by_element());
    moved.call = Split::Call::moved;
    for (const Value& input : step.inputs) moved.inputs.push_back(uncut(input).by_element());
    return moved;
  }
  if (folds(step, output) && coarse.output.inner_size() == 1) coarse.call = Split::Call::folded;
  return coarse;
}

Split by_formula(const Step& step, const Value& output) {
  Axes in_memory = own(output, 0, rank(output));
  std::ranges::sort(in_memory, std::greater(),
                    [&](const Axis& axis) { return output.strides[axis.dim]; });
  Split split = starting_with({in_memory, {}});
  split.call = Split::Call::formula;
  split.inputs.resize(step.inputs.size());
  return split;
}

Split unsplit(const Step& step, const Value& output) {
  Split whole = starting_with(uncut(output));
  for (const Value& input : step.inputs) whole.inputs.push_back(uncut(input));
  return whole;
}

}  // namespace halfwatch::detail
