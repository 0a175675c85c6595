#pragma once

#include <c10/util/flat_hash_map.h>

#include <functional>
#include <map>
#include <span>

#include "core/formula.h"
#include "trace/step.h"

namespace halfwatch::detail {

/// Works out elements of a fused kernel's output in fp64, from its formula.
class Evaluator {
 public:
  using Correction = std::function<bool(std::span<const int64_t>, std::span<double>)>;
  /// Gives an operand's elements on the host.
  using Fetch = std::function<const at::Tensor&(const Value&)>;

  /// With `limit`, masks and clamps at its limit, or at that of fp16 or bf16, widen with the
  /// format.
  Evaluator(const Step& step, const Value& output, Fetch fetch, const Limits* limit);

  /// The elements at these offsets of the output's storage, which hold `actual`. `correct` is
  /// empty, or has an entry for each input, and must be alike in all calls.
  std::vector<double> run(std::span<const int64_t> offsets, std::span<const double> actual,
                          std::span<const Correction> correct);
  /// Whether any correction has changed a value so far.
  [[nodiscard]] bool corrected() const { return corrected_; }

  /// The op from which on the values that make that element are `wrong`. Null if none is known.
  const Place* origin_of(int64_t offset, c10::function_ref<bool(double)> wrong);

 private:
  using Column = std::vector<double>;
  /// For each instruction, its values for some elements. Empty until they are needed.
  struct Lanes {
    size_t count;
    std::vector<Column> columns;
  };
  using Write = std::pair<int64_t, int64_t>;  // a scatter's offset, and its point

  [[nodiscard]] Lanes lanes_for(Column elements) const;
  const Column& column(int32_t number, Lanes& lanes);
  Column compute(const Instruction& instruction, Lanes& lanes);
  Column load(size_t argument, const Column& offsets);
  Column reduce(const Instruction& instruction, Lanes& lanes);
  /// Calls `visit(lanes, terms)` on the terms of each key in turn, until it returns false.
  template <class Visit>
  void for_terms(const Instruction& reduction, std::span<const double> keys, const Visit& visit);
  [[nodiscard]] int64_t count_of(int32_t number) const;
  [[nodiscard]] double widened(double limit) const;
  Column at_points(int32_t number, const Column& points);
  std::span<const Write> writes_to(int64_t offset);
  Column scattered(std::span<const int64_t> offsets, std::span<const double> actual);
  const Place* trace_back(int32_t number, Lanes& lanes, size_t lane,
                          c10::function_ref<bool(double)> wrong);

  const Step& step_;
  const Formula& formula_;
  const Value& output_;
  Fetch fetch_;
  const Limits* limit_;
  std::span<const Correction> correct_;
  bool corrected_ = false;
  std::map<const Instruction*, ska::flat_hash_map<double, double>> reduced_;  // by key
  std::optional<std::vector<Write>> writes_;
};

}  // namespace halfwatch::detail
