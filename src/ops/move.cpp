// Ops whose output holds their operands' elements and literals, perhaps in another dtype.

#include "ops/table.h"

namespace halfwatch::detail {
namespace {

/// What an argument makes of index_put or scatter: it then sums or multiplies, and does not copy.
bool combines(const Op& op, Arguments args) {
  return op.find("reduce") || op.argument(args, "accumulate") == c10::IValue(true);
}

class Move : public OpModel {
 public:
  enum class Parts : uint8_t {
    moved,     // an op that is run on the numbers of its elements shows where each goes
    in_order,  // the output has the elements of its operand, in order
    along_dim,
    by_list,  // along `dim`, at places that all slices share
    padded,
  };

  /// With `fills`, it may also give zeros.
  explicit Move(Parts parts = Parts::moved, bool fills = false) : parts_(parts), fills_(fills) {}

  [[nodiscard]] Range output(const OpCall& call) const override {
    if (combines(call.op, call.args)) return combined(call);
    std::optional<Range> result = fills_ ? std::optional(point(0)) : std::nullopt;
    Range places = whole_numbers();
    for (size_t i = 0; i < call.args.size(); ++i) {
      const auto* input = std::ranges::find(call.inputs, i, &Operand::position);
      const bool literal = input == call.inputs.end() || (*input)->shape.empty();
      const Parameter& parameter = call.op.parameters[i];
      const bool chooses = parameter.name == "condition" || parameter.name == "mask" ||
                           parameter.name.starts_with("ind") || parameter.name == "repeats";
      if (input == call.inputs.end() && !parameter.number && !call.args[i].isTensor()) continue;
      const std::optional<Range> operand = parameter.read ? call.find(i) : std::nullopt;
      if (!operand) continue;
      const Range values = input == call.inputs.end() ? as_mask(*operand) : *operand;
      if (chooses) {
        places = either(places, values);
      } else {
        result = either(result.value_or(values), literal ? as_mask(values) : values);
      }
    }
    const Range copied = abrupt(result.value_or(point(0)), {places});
    if (call.output.floating()) return copied;
    // A cast to an integer drops what is small.
    const bool dropped = call.output.dtype != at::kBool && copied.small + copied.error < 1;
    return dropped ? whole_numbers() : abrupt(whole_numbers(), {copied});
  }

  [[nodiscard]] Inner inner(const OpCall& call) const override {
    const c10::IValue& how = call.argument("reduce");
    return how.isNone() || how == c10::IValue("add") ? Inner::fits : OpModel::inner(call);
  }

  [[nodiscard]] Handling handling(const Op& op, Arguments args,
                                  size_t /*position*/) const override {
    return {Handling::takes_mask | (combines(op, args) ? 0U : Handling::copies)};
  }

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    if (parts_ == Parts::along_dim || parts_ == Parts::by_list)
      return along_dim(call, parts_ == Parts::by_list);
    if (parts_ == Parts::in_order && call.inputs.size() == 1) return in_order(call);
    const c10::IValue& mode = call.argument("mode");
    if (parts_ != Parts::padded || !(mode.isNone() || mode == c10::IValue("constant")))
      return by_element(call);
    const auto padded = std::ssize(call.argument("pad").toListRef()) / 2;
    return by_leading_dims(call, call.output.rank() - padded);
  }

  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    const auto narrowed = [&](const Operand* input) {
      return input->floating() && input->dtype != call.output.dtype &&
             c10::elementSize(input->dtype) >= c10::elementSize(call.output.dtype);
    };
    if (coarse.way == Split::Way::copy || call.op.is(kCasts | kForeach) ||
        combines(call.op, call.args) || !call.output.floating() ||
        std::ranges::any_of(call.inputs, narrowed)) {
      return coarse;
    }
    Split moved(uncut(call.output).by_element(), Split::Way::moved);
    for (const Operand* input : call.inputs) moved.inputs.push_back(uncut(*input).by_element());
    return moved;
  }

  static Split in_order(const OpCall& call) {
    const Operand& input = *call.inputs[0];
    Split split(uncut(call.output).by_element(), Split::Way::copy);
    split.inputs.push_back(
        input.numel == call.output.numel
            ? uncut(input).by_element()
            : Cut{aligned(split.output.parts, input, call.output.rank() - input.rank()), {}});
    return split;
  }

 private:
  [[nodiscard]] Range combined(const OpCall& call) const {
    if (call.argument("reduce") == c10::IValue("multiply")) return OpModel::output(call);
    const auto source = call.op.find(call.op.find("values") ? "values" : "src");
    return scattered_sum(call, call.at(0), source ? call.at(*source) : call.named("value", 0));
  }

  Parts parts_;
  bool fills_;
};

class Identity final : public Move {
  [[nodiscard]] Range output(const OpCall& call) const override { return call.range(0); }
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    return in_order(call);
  }
};

Range zeros_or_ones(const OpCall& /*call*/) { return whole_numbers(0, 1); }

}  // namespace

const OpModel& identity_model() {
  static const auto* const model = new Identity;
  return *model;
}

void add_move_family(OpTable& table) {
  using enum Move::Parts;
  constexpr uint64_t kAll = kMoves | kExact;
  table.add(
      "to _to_copy type_as copy chalf _autocast_to_reduced_precision _autocast_to_full_precision",
      kAll | kCasts | kPointwise, Move(in_order));
  table.add("clone contiguous reshape reshape_as flatten ravel lift_fresh_copy", kAll,
            Move(in_order));
  table.add(
      "complex concatenate stack hstack vstack repeat tile repeat_interleave flip roll fill full "
      "full_like "
      "new_full scalar_tensor pin_memory pixel_shuffle pixel_unshuffle upsample_nearest1d "
      "upsample_nearest3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d",
      kAll, Move());
  table.add("cat concat", kAll, Move(along_dim));
  table.add("slice_backward", kAll, Move(along_dim, /*fills=*/true));
  table.add("select_backward im2col diag_embed", kAll, Move(moved, /*fills=*/true));
  table.add("pad constant_pad_nd", kAll, Move(padded, /*fills=*/true));

  table.add("index take take_along_dim masked_select embedding _unsafe_index", kPicks | kExact,
            Move());
  table.add("diag", kPicks | kExact, Move(moved, /*fills=*/true));
  table.add("gather", kPicks | kExact, Move(along_dim));
  table.add("index_select", kPicks | kExact, Move(by_list));

  table.add("where masked_fill", kReplaces | kExact | kPointwise, Move());
  table.add("masked_scatter index_fill slice_scatter select_scatter fill_diagonal",
            kReplaces | kExact, Move());
  table.add("index_copy index_put _index_put_impl", kReplaces | kExact | kScatters, Move());
  table.add("scatter", kReplaces | kExact | kScatters, Move(along_dim));
  table.add("tril triu", kReplaces | kExact, Move(moved, /*fills=*/true));

  table.add("zeros ones eye zero zeros_like ones_like new_zeros new_ones", kExact,
            Kernel(0, zeros_or_ones));
  table.add("arange", kExact, Kernel(0));
  table.add("zeros_like ones_like full_like new_zeros new_ones new_full", kShapeOnly);
  table.add("ones_like", kSeedsGradient);
  table.add("copy fill zero", kOverwrites);
  table.add("type_as to reshape_as", kBorrowsType);
}

}  // namespace halfwatch::detail
