#pragma once

#include <unordered_map>

#include "shadow/elements.h"
#include "shadow/evaluator.h"
#include "shadow/move_map.h"
#include "shadow/part_call.h"
#include "shadow/patches.h"

namespace halfwatch::detail {

/// Runs parts of an op again, in fp64 on the host, a tile at a time. Its members throw NoReplay,
/// and need a NoHookGuard around them.
class Replayer {
 public:
  /// Some parts' elements of the output.
  struct Tile {
    std::span<const int64_t> parts;    // each has the same number of elements
    std::span<const int64_t> offsets;  // in its storage
    std::span<const double> actual;    // what the op gave
    std::span<const double> wide;      // what it gives in fp64, for the operands that it had
    std::span<const double> truth;     // and for their true values
    /// The largest finite magnitude in the row of the i-th actual element.
    c10::function_ref<double(size_t)> row_peak;
  };
  /// For each input that is not sound: puts its true values in place of those that it holds at
  /// these offsets of its storage, and returns whether any changed.
  using Correct = std::span<const Evaluator::Correction>;

  /// The largest parts to use, if they fit the budget.
  enum class Grain : uint8_t { whole, parts, finest };

  /// With `limit`, masks and clamps at that format's limit widen with the format.
  Replayer(const Step& step, const Value& output, int64_t budget, const Limits* limit, Grain grain);

  [[nodiscard]] int64_t parts() const { return split_.parts; }
  /// Whether a few parts cost about as much as all of them.
  [[nodiscard]] bool runs_whole() const { return split_.way == Split::Way::moved; }
  [[nodiscard]] Layout output_layout() const {
    return {split_.output, output_.strides, output_.offset};
  }

  /// Whether each part reads elements of the input that the others do not, or just one.
  [[nodiscard]] bool has_own_share(size_t input, bool one_element) const {
    const Cut& cut = split_.inputs[input];
    const bool single = cut.inner_size() == 1 && split_.output.inner_size() == 1;
    return split_.way != Split::Way::formula &&
           (single || (!one_element && !cut.shared && !split_.window));
  }

  // The parts that hold such elements.
  Parts in_output(Magnitudes wanted);
  /// Or a row of the output with nothing as large as `least`.
  Parts with_row_below(double least);
  Parts in_input(size_t input, Magnitudes wanted);
  /// Of one source, or of all.
  Parts in_input(size_t input, const Patches& patches, std::optional<uint16_t> source);

  void run(const Parts& parts, Correct correct, c10::function_ref<void(const Tile&)> visit);
  /// `parts` must be in order.
  void run(std::span<const int64_t> parts, Correct correct,
           c10::function_ref<void(const Tile&)> visit);

  /// The parts' true values if the op ran in `dtype`, and with `literal(x)` in place of each number
  /// x among its arguments. Empty if it has no such kernel. No other run may follow.
  std::vector<double> run_in(at::ScalarType dtype, std::span<const int64_t> parts, Correct correct,
                             std::function<double(double)> literal = {});

  /// In a fused kernel, the op from which on the values that make the output's element at that
  /// offset are `wrong`. Null if none is known.
  const Place* origin_of(int64_t offset, c10::function_ref<bool(double)> wrong);

 private:
  struct Values {
    [[nodiscard]] bool corrected() const { return !truth.is_same(wide); }

    at::Tensor wide;
    at::Tensor truth;               // the same tensor if nothing was corrected
    std::vector<int64_t> firsts{};  // the offset at which each part's share begins
  };

  /// Elements that are held for a tile: once, and for each of its parts.
  struct Footprint {
    int64_t shared = 0;
    int64_t each = 0;
  };

  const at::Tensor& host(const Value& value);
  /// Its copy on the host if there is one, and else the tensor on its own device.
  at::Tensor nearest(const Value& value) const;
  [[nodiscard]] Footprint footprint(c10::function_ref<bool(size_t)> corrected) const;
  [[nodiscard]] int64_t parts_per_tile(Correct correct) const;
  Parts named_parts();
  /// The parts that read what `mark` finds in the input.
  Parts reading(size_t input, c10::function_ref<void(const Cut&, Parts&)> mark);
  Values read(size_t input, const Cut& cut, std::span<const int64_t> parts, Correct correct);
  /// The output's elements, from `operands_`.
  Values evaluate(std::span<const int64_t> parts);
  Values compute(std::span<const int64_t> parts, Correct correct);
  void unclip(Values& result, std::span<const int64_t> parts, Correct correct);
  Evaluator& evaluator(std::optional<Evaluator>& which);
  Values interpret(std::span<const int64_t> parts, std::span<const double> actual, Correct correct);
  void forgive_ties(const at::Tensor& truth, std::span<const double> actual) const;
  void run_tile(std::span<const int64_t> parts, Correct correct,
                c10::function_ref<void(const Tile&)> visit);

  // For parts that cannot be read straight from the operands.
  [[nodiscard]] std::vector<int64_t> rows_under(std::span<const int64_t> parts) const;
  Values read_windows(std::span<const int64_t> parts, Correct correct);
  Values fold(int64_t part, Correct correct);
  const MoveMap& move_map();
  Values move(std::span<const int64_t> parts, std::span<const double> actual, Correct correct);

  const Step& step_;
  const Value& output_;
  int64_t budget_;
  int64_t tile_;   // elements
  PartCall call_;  // in fp32 for an op that has no fp64 kernel
  Split split_;
  std::vector<Values> operands_;
  std::optional<MoveMap> move_map_;
  std::optional<Evaluator> on_actual_values_;
  std::optional<Evaluator> on_true_values_;
  std::unordered_map<const Value*, at::Tensor> on_host_;
  std::unordered_map<int64_t, double> row_peaks_;
};

}  // namespace halfwatch::detail
