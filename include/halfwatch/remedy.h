#pragma once

#include <halfwatch/watch.h>

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace halfwatch {

/// The ops to compute in fp32, as find_plan() or repair() found them, or as you write them.
struct HALFWATCH_API Plan {
  /// One op in one module, or a pattern for several.
  struct Entry {
    std::string scope;  ///< A module path, in which `*` is a wildcard.
    std::string op;     ///< An op such as "aten::pow", in which `*` is a wildcard.
    /// For torch::nn models, whose module paths are known only in hindsight: the module whose
    /// parameter was read last. Set by find_plan.
    std::optional<std::string> after{};

    /// Compares every member.
    bool operator==(const Entry&) const = default;
  };

  /// The entries of like modules, as a person would act on them.
  struct Advice {
    std::string modules;           ///< A pattern for the modules, such as `*.layer_norm`.
    std::vector<std::string> ops;  ///< The ops to keep in fp32 there.
    std::string source;            ///< The "file:line" of the first of those ops, or empty.
    std::string why;               ///< What fails otherwise.
    int64_t count = 0;             ///< How many modules need it.
    int64_t matched = 0;           ///< How many modules the pattern matches.

    /// Compares every member.
    bool operator==(const Advice&) const = default;
  };

  /// What repair() changes in one submodule of an eager Python model, whose others are narrow.
  struct Submodule {
    std::string path;     ///< As `named_modules()` spells it.
    bool wide = false;    ///< Whether its own weights stay in fp32.
    std::string inputs;   ///< The format that its inputs are cast to, or empty.
    std::string outputs;  ///< The format that its outputs are cast to, or empty.
    std::string why;      ///< The reason.

    /// Compares every member.
    bool operator==(const Submodule&) const = default;
  };

  /// A weight or a result that a rescaled program holds times `2^-exponent`.
  struct ScaledTensor {
    std::string name;            ///< As the graph has it.
    std::string module;          ///< The module that computes it, or empty.
    bool weight = false;         ///< Whether the factor is in the stored weight.
    int exponent = 0;            ///< Above 0 if it is scaled down.
    double headroom_before = 0;  ///< In bits, on the given inputs.
    double headroom_after = 0;   ///< The same, once it is scaled.

    /// Compares every member.
    bool operator==(const ScaledTensor&) const = default;
  };

  /// An op that rescaling has inserted.
  struct Multiplication {
    std::string tensor;  ///< The name of its operand.
    std::string module;  ///< The module of the first op that reads its result, or empty.
    std::string reader;  ///< That op.
    double factor = 1;   ///< A power of two.
    std::string dtype;   ///< The format that it computes in.

    /// Compares every member.
    bool operator==(const Multiplication&) const = default;
  };

  /// What a repair has multiplied by powers of two.
  struct Rescaling {
    std::vector<ScaledTensor> tensors{};            ///< In the order of the graph, without views.
    std::vector<Multiplication> multiplications{};  ///< In the order of the graph.
    /// The least headroom that a narrow value would have unscaled, in bits, on the given inputs.
    std::optional<double> headroom_before{};
    std::optional<double> headroom_after{};  ///< The least that one has.

    /// Compares every member.
    bool operator==(const Rescaling&) const = default;
  };

  std::vector<Entry> entries{};  ///< What to compute in fp32.

  bool verified = false;  ///< Whether a run with the plan was ok and within the tolerance.
  std::string reason{};   ///< Why no plan helps, if it is not verified.
  /// The relative L2 distance of the output that is furthest off: for find_plan() from a run with
  /// every op in fp32, and for repair() from the fp32 model.
  std::optional<double> error{};
  int passes = 0;                ///< How many forward passes the search took.
  std::vector<Advice> advice{};  ///< The entries, grouped by kind of module.

  std::string dtype{};                     ///< From repair(): the narrow format, such as "fp16".
  std::optional<double> narrow_weights{};  ///< From repair(): the share of the weights in it.
  /// From repair(): the share of the work of matmuls, convolutions and attention in it.
  std::optional<double> narrow_matmuls{};
  std::vector<std::string> warnings{};  ///< What the verification does not cover.
  std::vector<std::string> covered{};   ///< From repair(): the inputs and sizes that it does.
  /// From repair(), for an eager Python model alone.
  std::optional<std::vector<Submodule>> submodules{};
  /// From repair(), for ONNX alone: the nodes that a converter must leave in fp32.
  std::optional<std::vector<std::string>> block_list{};
  std::optional<Rescaling> rescaling{};  ///< From a Python `repair` with `rescale=True` alone.

  /// The number of entries.
  [[nodiscard]] size_t size() const { return entries.size(); }
  /// The plan in the format that load() reads.
  [[nodiscard]] std::string to_json() const;
  /// Reads what to_json() gave. Throws Error if the text is no plan.
  static Plan from_json(std::string_view json);
  /// Reads a saved plan. Throws Error if the file is no plan.
  static Plan load(const std::filesystem::path& path);
  /// Writes the plan as JSON. A failure leaves the old file whole.
  void save(const std::filesystem::path& path) const;
};

/// Prints the advice, and then the entries as module and op lists.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Plan& plan);

/// The settings of find_plan().
struct PlanOptions {
  /// The options of the watch around each pass.
  Options watch{};
  /// The relative L2 distance from the wide run that the plan must reach.
  double tolerance = 0.01;
  /// Gets one line for each forward pass. The default prints it to a terminal's stderr.
  std::function<void(std::string_view)> progress{};
};

/// What a forecast takes to become of the model's own casts to fp32.
enum class Casts : uint8_t {
  kept,      ///< They stay in fp32, as with `model.half()`.
  narrowed,  ///< They become narrow too, as with a converter that rewrites an fp32 graph.
};

namespace detail {
class Enforcer;
HALFWATCH_API Report forecast(const Computation& fn, c10::ScalarType target, Options options,
                              Casts casts);
HALFWATCH_API Report compare(const Computation& fn, Options options, double tolerance);
HALFWATCH_API Plan find_plan(const Computation& fn, const PlanOptions& options);
HALFWATCH_API std::optional<Difference> repeat(const Computation& fn, int times, Options options);
}  // namespace detail

/// Enforces a plan on the ops of its lifetime, alone or with a watch. Tensors keep their dtypes.
class HALFWATCH_API Apply {
 public:
  /// Starts enforcing. `model` is the one that the plan was found with.
  explicit Apply(const Plan& plan, const Modules& model = {});
  Apply(const Apply&) = delete;
  Apply& operator=(const Apply&) = delete;
  /// Warns about entries that matched nothing, unless unmatched() was called.
  ~Apply();

  /// The entries that have matched no op so far.
  std::vector<Plan::Entry> unmatched();

 private:
  std::shared_ptr<detail::Enforcer> enforcer_;
  std::shared_ptr<detail::Frame> frame_;
  bool asked_ = false;
};

/// Enforces a plan while the result lives: `auto guard = halfwatch::apply(plan, model);`
[[nodiscard]] inline Apply apply(const Plan& plan, const Modules& model = {}) {
  return Apply(plan, model);
}

/// Runs `fn` as it is, and reports what would fail if its model were converted to `target`. Sites
/// add up over all the inputs that `fn` runs, and over forecasts that are merged.
///
/// With Options::model, `fn` may be called once more, while the tensors that it reads hold narrow
/// values. No other thread may use them meanwhile.
template <class Fn>
Report forecast(Fn&& fn, c10::ScalarType target = c10::ScalarType::Half, Options options = {},
                Casts casts = Casts::kept) {
  return detail::forecast(detail::computation(fn), target, std::move(options), casts);
}

/// Watches `fn` beside an fp64 shadow of it, which also finds `precision_loss`: a result that is
/// further than `tolerance` (relative L2) from the shadow's.
template <class Fn>
Report compare(Fn&& fn, Options options = {}, double tolerance = 0.1) {
  return detail::compare(detail::computation(fn), std::move(options), tolerance);
}

/// Finds the ops to compute in fp32. `fn` is called many times, and must return the
/// same tensors each time.
template <class Fn>
Plan find_plan(Fn&& fn, const PlanOptions& options = {}) {
  return detail::find_plan(detail::computation(fn), options);
}

/// Calls `fn` `times` times, and names the first op whose statistics are not always the same.
template <class Fn>
std::optional<Difference> repeat(Fn&& fn, int times, Options options = {}) {
  return detail::repeat(detail::computation(fn), times, std::move(options));
}

}  // namespace halfwatch
