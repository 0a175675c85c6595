// Weighted sums: matmuls, convolutions and einsum.

#include <map>
#include <ranges>

#include "core/thresholds.h"
#include "ops/contract.h"

namespace halfwatch::detail {
namespace {

bool is_bias(const Op& op, size_t position) {
  return op.parameters[position].name == "bias" || (op.is(kAddsBias) && position == 0);
}

class Matmul : public Contraction {
 protected:
  [[nodiscard]] double terms(const OpCall& call) const override {
    const Operand& left = *call.inputs[left_of(call)];
    const bool all_batches = call.op.short_name().starts_with("addbmm");
    return static_cast<double>(left.shape.back()) * (all_batches ? left.shape[0] : 1);
  }

  /// A row of zeros, as padding is, gives one.
  [[nodiscard]] Range output(const OpCall& call) const override {
    Range result = Contraction::output(call);
    if (call.inputs.size() != 2 || call.op.is(kAddsBias) || call.output.rank() < 2) return result;
    const Operand& left = *call.inputs[0];
    const int64_t rows = left.numel / left.shape.back();
    if (left.rank() > 1 && call.first_output.zeros >= call.output.shape.back() && !call.errs()) {
      const int64_t zero_rows =
          call.rows_below(0, -1, std::numeric_limits<float>::denorm_min()).value_or(0);
      result.zeros = static_cast<double>(zero_rows) * call.output.numel / rows;
    }
    return result;
  }

  /// The parts are the rows of each block of columns of each matrix.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t tile) const override {
    const size_t first = call.op.is(kAddsBias) ? 1 : 0;
    if (call.inputs.size() < first + 2 || call.op.short_name().starts_with("addbmm"))
      return std::nullopt;
    const Operand& output = call.output;
    const Operand& left = *call.inputs[first];
    const Operand& right = *call.inputs[first + 1];
    if (left.position != first || right.rank() < 2) return std::nullopt;

    const bool linear = call.op.short_name() == "linear";
    const int64_t last = output.rank() - 1;
    const int64_t depth = left.shape.back();
    const int64_t columns = output.shape[last];
    const int64_t width = block_width(columns, depth, tile);
    const auto blocks = [&](int64_t dim) { return Axes{{columns / width, dim, width}}; };
    const int64_t batch_rank = right.rank() == 2 ? 0 : last - (left.rank() > 1 ? 1 : 0);
    const Axes batch = axes_of(output, 0, batch_rank);
    const Axes rows = axes_of(output, batch_rank, last);

    Split split({join({batch, blocks(last), rows}), {{width, last}}});
    split.group = size_of(rows);
    split.leading = call.op.name.find("bmm") != std::string::npos ? 1 : 0;
    for (const Operand* input : call.inputs) {
      const int64_t end = input->rank() - 1;
      const int64_t shift = last - end;
      if (input == &left) {
        split.inputs.push_back({join({aligned(batch, left, left.rank() > 1 ? shift : batch_rank),
                                      nowhere(columns / width), aligned(rows, left, shift)}),
                                {{depth, end}}});
      } else if (input == &right) {
        split.inputs.push_back(
            {join({aligned(batch, right, batch_rank - (end - 1)), blocks(linear ? 0 : end),
                   nowhere(split.group)}),
             linear ? Axes{{width, 0}, {depth, 1}} : Axes{{depth, end - 1}, {width, end}},
             /*shared=*/true});
      } else {  // a bias
        split.inputs.push_back({aligned(split.output.parts, *input, shift),
                                aligned(split.output.inner, *input, shift)});
      }
    }
    const double beta = number_in(call.argument("beta")).value_or(1);
    if (left.floating() && call.inputs.size() <= 3) {
      const bool biased = call.inputs.size() == 3 && beta != 0;
      split.product = {first, linear, biased ? std::optional(2 - 2 * first) : std::nullopt,
                       number_in(call.argument("alpha")).value_or(1), beta};
    }
    return split;
  }

 private:
  static size_t left_of(const OpCall& call) {
    return is_bias(call.op, call.inputs[0]->position) ? 1 : 0;
  }
};

class Convolution final : public Contraction {
  [[nodiscard]] double terms(const OpCall& call) const override {
    const Operand& weight = *call.inputs[1];
    return static_cast<double>(weight.numel) / std::min(weight.shape[0], weight.shape[1]);
  }

  /// By sample, or if those are large by the rows of each.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t tile) const override {
    if (call.inputs.size() < 2 || call.inputs[0]->rank() != call.inputs[1]->rank())
      return std::nullopt;
    const Operand& image = *call.inputs[0];
    const Operand& weight = *call.inputs[1];
    const c10::IValue& transposed = call.argument("transposed");
    const bool whole =
        (image.numel + call.output.numel) / image.shape[0] <= tile ||
        call.argument("padding").isString() ||
        (transposed.isBool() ? transposed.toBool() : call.op.find("output_padding").has_value());
    std::optional<Split> split = whole ? by_leading_dims(call, 1) : by_window(call);
    // The kernels for fp64 unfold their input.
    if (split)
      split->scratch +=
          split->output.inner_size() / call.output.shape[1] * weight.numel / weight.shape[0];
    return split;
  }

  static Split by_window(const OpCall& call) {
    const Operand& image = *call.inputs[0];
    const auto first = [&](const char* name) { return call.argument(name).toIntVector().at(0); };
    const auto cut = [&](const Operand& tensor) {
      return Cut{join({axes_of(tensor, 0, 1), axes_of(tensor, 2, 3)}),
                 join({axes_of(tensor, 1, 2), nowhere(1), axes_of(tensor, 3, tensor.rank())})};
    };
    Split split(cut(call.output));
    split.window = {first("stride"), first("padding"),
                    first("dilation") * (call.inputs[1]->shape[2] - 1) + 1, image.shape[2],
                    call.output.shape[2]};
    for (const Operand* input : call.inputs)
      split.inputs.push_back(input == &image ? cut(image) : uncut(*input, split.parts));
    split.scratch = 4 * split.window->taps * split.inputs[0].inner_size();
    split.adapt = [place = call.op.find("padding").value(), count = image.rank() - 2](
                      auto& args, auto /*parts*/) {
      std::vector<int64_t> padding = args[place].toIntVector();
      padding.resize(count, padding[0]);
      padding[0] = 0;
      args[place] = padding;
    };
    return split;
  }
};

class Einsum final : public Contraction {
  struct Equation {
    std::vector<std::string> inputs;
    std::string output;
  };

  /// Absent unless it names its output.
  static std::optional<Equation> equation_of(const OpCall& call) {
    std::string text = call.args[0].toStringRef();
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    if (arrow == std::string::npos) return std::nullopt;
    Equation equation{{}, text.substr(arrow + 2)};
    for (const auto input : std::views::split(std::string_view(text).substr(0, arrow), ','))
      equation.inputs.emplace_back(input.begin(), input.end());
    return equation.inputs.size() == call.inputs.size() ? std::optional(equation) : std::nullopt;
  }

  /// The product of the sizes that it sums over.
  [[nodiscard]] double terms(const OpCall& call) const override {
    const std::optional<Equation> equation = equation_of(call);
    std::map<char, int64_t> sizes;
    for (size_t j = 0; equation && j < call.inputs.size(); ++j) {
      const std::string& letters = equation->inputs[j];
      const Shape& shape = call.inputs[j]->shape;
      for (size_t i = 0; i < letters.size(); ++i) {
        if (equation->output.find(letters[i]) != std::string::npos) continue;
        if (letters[i] == '.') return Contraction::terms(call);
        const int64_t size = shape[i < letters.find('.') ? i : shape.size() - (letters.size() - i)];
        sizes[letters[i]] = std::max(sizes[letters[i]], size);
      }
    }
    double count = 1;
    for (const auto& [letter, size] : sizes) count *= static_cast<double>(size);
    return equation ? count : Contraction::terms(call);
  }

  /// By the leading letters of the output, as long as each operand starts with all or has none.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    const std::optional<Equation> equation = equation_of(call);
    if (!equation) return std::nullopt;
    const auto splits_on = [&](std::string_view letters) {
      return letters.find('.') == std::string::npos &&
             std::ranges::all_of(equation->inputs, [&](const std::string& input) {
               const size_t rest = input.starts_with(letters) ? letters.size() : 0;
               return input.find_first_of(letters, rest) == std::string::npos;
             });
    };
    auto leading = std::ssize(equation->output);
    while (leading > 0 && !splits_on(equation->output.substr(0, leading))) --leading;
    if (leading == 0) return std::nullopt;
    const auto cut = [&](const Operand& tensor) {
      return Cut{aligned(axes_of(call.output, 0, leading), tensor, 0),
                 join({Axes(leading - 1, nowhere(1)[0]), axes_of(tensor, leading, tensor.rank())})};
    };
    Split split(cut(call.output));
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const bool has = equation->inputs[i].starts_with(equation->output[0]);
      split.inputs.push_back(has ? cut(*call.inputs[i]) : uncut(*call.inputs[i], split.parts));
    }
    return split;
  }
};

/// Each gradient is a weighted sum of the incoming one and of the input or the weight, or of ones.
class ConvolutionBackward final : public Contraction {
  [[nodiscard]] Range output(const OpCall& call) const override {
    if (call.inputs.size() < 3) return OpModel::output(call);  // NOLINT(*-parent-virtual-call)
    const Range other = either(either(call.at(1), call.at(2)), point(1));
    const Operand& gradient = *call.inputs[0];
    const double count = std::max(gradient.numel / gradient.shape[1], call.inputs[2]->numel);
    return weighted_sum({call.at(0), other}, count);
  }

  /// A gradient that was not asked for has no position.
  static bool is_of_input(const OpCall& call) {
    return call.output.position == 0 && call.args.back().toListRef()[0].toBool();
  }

  /// The input's gradient goes by sample. Those of the weight and bias sum over all samples.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    if (call.inputs.size() < 3) return std::nullopt;
    const bool by_sample = is_of_input(call);
    std::optional<Split> split = by_sample ? by_leading_dims(call, 1) : unsplit(call);
    if (!split) return split;
    if (by_sample) split->inputs[1] = by_dim(*call.inputs[1], 0);
    split->by_item = true;
    split->adapt = [by_sample, of_bias = call.output.rank() == 1](auto& args, auto /*parts*/) {
      args.back() = c10::List<bool>({by_sample, !by_sample && !of_bias, of_bias});
    };
    return split;
  }

  /// By output channel, for which the kernel unfolds all of the input each time.
  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    if (call.inputs.size() < 3 || is_of_input(call) || !coarse.adapt ||
        call.argument("groups").toInt() != 1 || call.argument("transposed").toBool())
      return coarse;
    Split split(by_dim(call.output, 0));
    split.inputs = {by_dim(*call.inputs[0], 1), uncut(*call.inputs[1], split.parts),
                    by_dim(*call.inputs[2], 0)};
    split.by_item = true;
    split.adapt = [first = std::move(coarse.adapt)](auto& args, auto parts) {
      first(args, parts);
      args[0] = args[0].toTensor().transpose(0, 1);
      args[3] = std::vector{std::ssize(parts)};
    };
    return split;
  }

  [[nodiscard]] Inner inner(const OpCall& /*call*/) const override { return Inner::fits; }
};

}  // namespace

Range Contraction::weighted_sum(const std::vector<Range>& factors, double count, bool once) {
  Range term = point(1);
  double off = 0;  // terms that hold an element which is off
  for (const Range& factor : factors) {
    Range data = as_data(factor);
    data.mask = false;
    term = as_data(product_of(term, data));
    off += factor.error > 0 ? factor.off : 0;
  }
  term.off = off;
  Range sum = either(summed(term, count, once), point(0));
  sum.infinite = false;  // it is no mask any more
  return sum;
}

double Contraction::terms(const OpCall& call) const {
  double count = 1;
  for (const Operand* input : call.inputs) count *= static_cast<double>(input->numel);
  return count;
}

Range Contraction::output(const OpCall& call) const {
  std::vector<Range> factors;
  Range bias = point(0);
  const Range beta = call.named("beta", 1);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!is_bias(call.op, call.inputs[i]->position)) {
      factors.push_back(call.range(i));
    } else if (!beta.zero) {
      bias = product_of(call.range(i), beta);
    }
  }
  if (factors.empty()) return bias;
  const Range sum =
      product_of(weighted_sum(factors, terms(call), /*once=*/!call.op.is(kHidesInFp16)),
                 call.named("alpha", 1));
  return sum_of(as_data(sum), bias);
}

/// Three factors are multiplied two at a time, and autocast narrows the operands first.
Inner Contraction::inner(const OpCall& call) const {
  if (call.output.dtype == at::kDouble) return Inner::fits;
  const auto is_factor = [&](const Operand* input) {
    return input->floating() && !is_bias(call.op, input->position);
  };
  if (std::ranges::count_if(call.inputs, is_factor) < 3) return Inner::fits;
  if (call.output.dtype != at::kHalf) return OpModel::inner(call);
  return Inner::may_flush;  // an overflow shows
}

Handling Contraction::handling(const Op& op, Arguments args, size_t position) const {
  if (!op.is(kAddsBias) || position != 0) return {Handling::shows | Handling::mixes_mask};
  const bool unread = number_in(op.argument(args, "beta")) == 0;
  return {Handling::takes_mask | (unread ? Handling::copies : Handling::shows)};
}

void add_contract_family(OpTable& table) {
  constexpr uint64_t kManyFactors = kMixes | kHidesInFp16 | kHidesExtremes;
  table.add("linear matmul mm bmm mv dot", kMixes, Matmul());
  table.add("addmm addmv baddbmm addbmm", kMixes | kAddsBias, Matmul());
  table.add(
      "conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d "
      "conv_transpose3d",
      kMixes | kConvolves, Convolution());
  table.add("convolution_backward", kMixes, ConvolutionBackward());
  table.add("einsum", kManyFactors, Einsum());
  table.add("tensordot", kMixes, Contraction());
  table.add("bilinear", kManyFactors, Contraction());
}

}  // namespace halfwatch::detail
