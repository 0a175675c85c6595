#include "cli/commands.h"

#include <fmt/format.h>
#include <halfwatch/detail/forecast.h>
#include <halfwatch/detail/repair.h>
#include <halfwatch/halfwatch.h>
#include <torch/csrc/jit/serialization/import.h>
#include <unistd.h>

#include <chrono>
#include <future>
#include <iostream>
#include <sstream>

#include "cli/checks.h"
#include "cli/exec.h"
#include "cli/inputs.h"
#include "core/cause.h"
#include "core/files.h"
#include "inputs/dtypes.h"
#include "render/words.h"

namespace halfwatch::cli {
namespace {

using detail::Computation;

/// Shows on a terminal what is taking long, and for how long.
class Progress {
 public:
  explicit Progress(std::string activity) {
    if (isatty(STDERR_FILENO) == 0) return;
    ticker_ = std::async(std::launch::async, [activity = std::move(activity),
                                              done = done_.get_future()] {
      int seconds = 0;
      while (done.wait_for(std::chrono::seconds(1)) == std::future_status::timeout) {
        std::cerr << fmt::format("\rhalfwatch: {} ({} s)", detail::printable(activity), ++seconds);
      }
      if (seconds > 0) std::cerr << "\r\x1b[K";
    });
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { done_.set_value(); }

 private:
  std::promise<void> done_;
  std::future<void> ticker_;
};

/// Standard output, unless a file is being written there.
std::ostream& console(const Arguments& arguments) {
  return arguments.json == "-" || arguments.html == "-" ? std::cerr : std::cout;
}

void print_progress(std::string_view line) { std::cerr << line << '\n'; }

void write(const std::string& path, const std::string& text) {
  if (path != "-") return detail::write_file(path, text);
  if (!(std::cout << text << std::flush)) throw Error("cannot write to standard output");
}

void save(const Arguments& arguments, const Report& report) {
  if (!arguments.json.empty()) write(arguments.json, report.to_json());
  if (!arguments.html.empty()) write(arguments.html, report.to_html());
}

/// Prints and saves a report, and holds it to the baseline, which is read before the work.
class Presenter {
 public:
  explicit Presenter(const Arguments& arguments) : Presenter(arguments, console(arguments)) {}
  Presenter(const Arguments& arguments, std::ostream& out) : arguments_(arguments), out_(out) {
    if (!arguments.baseline.empty()) baseline_ = Report::load(arguments.baseline);
  }

  [[nodiscard]] Status present(const Report& report) const {
    const char* no_colour = std::getenv("NO_COLOR");  // NOLINT(concurrency-mt-unsafe)
    const bool colour = isatty(&out_ == &std::cout ? STDOUT_FILENO : STDERR_FILENO) != 0 &&
                        (no_colour == nullptr || *no_colour == 0);
    if (arguments_.table) out_ << report.to_table();
    out_ << report.to_text(colour) << std::flush;
    save(arguments_, report);
    if (baseline_) {
      const auto [regressed, text] = against_baseline(*baseline_, report, arguments_.baseline_bits);
      out_ << text << std::flush;
      if (regressed) return kFinding;
    }
    return report.first() ? kFinding : report.ok() ? kOk : kUnobserved;
  }

 private:
  const Arguments& arguments_;
  std::ostream& out_;
  std::optional<Report> baseline_;
};

Model load(const ModelArguments& arguments) {
  const Progress progress("loading " + arguments.path);
  return load_model(arguments);
}

using Watcher = std::function<Report(const Computation&, const Options&)>;

Report plain_watch(const Computation& call, const Options& options) {
  return run(call, options, {}).report;
}

struct ModelThrew : Error {
  explicit ModelThrew(const std::string& cause)
      : Error(fmt::format("the model threw: {}; check the inputs' shapes and dtypes", cause)),
        cause(cause) {}

  std::string cause;
};

/// Runs the model under `watch`. If it throws, that is either a finding or the caller's mistake.
Report observe(const Model& model, Options options, const Watcher& watch) {
  options.model = model.modules;
  std::optional<std::string> failure;
  const Computation call = [&] {
    try {
      return model.call();
    } catch (const std::exception& error) {
      failure = detail::cause_of(error);
      return detail::Tensors();
    }
  };
  const Report report = [&] {
    const Progress progress("running the model");
    return watch(call, options);
  }();
  if (failure && !report.first()) throw ModelThrew(*failure);
  return model.dtype ? held_to(report, inputs::name_of(*model.dtype)) : report;
}

/// Loads the model and observes it, under each reading of its traced casts that matters.
Report examine(ModelArguments which, const Options& options, const Watcher& watch) {
  Model model = load(which);
  Report report = observe(model, options, watch);
  if (!model.guessed || !report.first()) return report;
  model = {};
  which.casts = TracedCasts::paired;
  return under_either(report, observe(load(which), options, watch), which.dtype);
}

Status diagnose(const Arguments& arguments, const ModelArguments& which, const Watcher& watch) {
  const Presenter presenter(arguments);
  return presenter.present(examine(which, arguments.options, watch));
}

}  // namespace

int run_model(const Arguments& arguments) {
  const Plan plan = arguments.plan.empty() ? Plan() : Plan::load(arguments.plan);
  ModelArguments model = arguments.model;
  model.may_be_package = arguments.plan.empty();
  return diagnose(arguments, model, [&](const Computation& call, const Options& options) {
    if (plan.entries.empty()) return plain_watch(call, options);
    Apply guard(plan, options.model);
    Report report = plain_watch(call, options);
    for (const Plan::Entry& entry : guard.unmatched()) {
      std::cerr << detail::printable(fmt::format(
                       "halfwatch: the plan entry {} in '{}' matched no op", entry.op, entry.scope))
                << '\n';
    }
    return report;
  });
}

int forecast_model(const Arguments& arguments) {
  ModelArguments as_it_is = arguments.model;
  const at::ScalarType target =
      as_it_is.dtype.empty() ? at::kHalf : inputs::dtype_named(as_it_is.dtype);
  as_it_is.dtype.clear();
  const Presenter presenter(arguments);
  const Report simulated =
      examine(as_it_is, arguments.options, [&](const Computation& call, const Options& options) {
        return detail::simulate(call, target, options,
                                arguments.narrow_casts ? Casts::narrowed : Casts::kept);
      });
  if (arguments.narrow_casts || c10::elementSize(target) != 2) return presenter.present(simulated);
  ModelArguments converted = arguments.model;
  converted.dtype = inputs::name_of(target);
  try {
    return presenter.present(
        detail::with_real_run(simulated, examine(converted, arguments.options, plain_watch), ""));
  } catch (const ModelThrew& thrown) {
    return presenter.present(detail::with_real_run(simulated, Report(), thrown.cause));
  }
}

int compare_model(const Arguments& arguments) {
  return diagnose(arguments, arguments.model, [&](const Computation& call, const Options& options) {
    return arguments.tolerance ? compare(call, options, *arguments.tolerance)
                               : compare(call, options);
  });
}

int plan_model(const Arguments& arguments) {
  const Model model = load(arguments.model);
  PlanOptions options{.watch = arguments.options, .progress = print_progress};
  options.watch.model = model.modules;
  options.watch.capture_dir.clear();
  options.tolerance = arguments.tolerance.value_or(options.tolerance);
  const Report as_it_is = observe(model, options.watch, plain_watch);
  if (!as_it_is.ok() && !as_it_is.first()) {  // no plan could be verified on what was not seen
    console(arguments) << as_it_is << std::flush;
    if (!arguments.html.empty()) write(arguments.html, as_it_is.to_html());
    return kUnobserved;
  }
  for (const std::string& warning : as_it_is.warnings())
    std::cerr << "halfwatch: warning: " << detail::printable(warning) << '\n';
  const Plan plan = find_plan(model.call, options);
  console(arguments) << plan << std::flush;
  if (plan.verified && !arguments.json.empty()) write(arguments.json, plan.to_json());
  if (!arguments.html.empty()) {
    const Apply guard(plan, model.modules);
    write(arguments.html, observe(model, options.watch, plain_watch).to_html());
  }
  return plan.verified ? kOk : kFinding;
}

int repair_model(const Arguments& arguments) {
  const ModelArguments& model = arguments.model;
  if (arguments.rescale)
    throw Error("--rescale takes an exported .pt2 or ONNX, not TorchScript, and needs Python");
  if (arguments.output.ends_with(".onnx"))
    throw Error("the ONNX exporter needs Python: use the command that pip installs");
  if (arguments.output.ends_with(".pt2"))
    throw Error(
        "-o: TorchScript is written as .pt or .onnx; for a .pt2, repair an exported program");
  const at::ScalarType dtype = model.dtype.empty() ? at::kHalf : inputs::dtype_named(model.dtype);
  const Script script = load_script(model);
  const auto calls = bind_calls(model.method, script.parameters, model.inputs);
  for (const auto& call : calls) inputs::move_to(c10::ivalue::Tuple::create(call), script.device);
  RepairOptions options{.margin_bits = arguments.margin_bits, .progress = print_progress};
  options.tolerance = arguments.tolerance.value_or(options.tolerance);

  detail::ScriptRepair repair(script.module, model.method, calls, dtype, options,
                              /*unfused=*/false);
  const Plan& plan = repair.search.plan;
  std::stringstream file;
  if (plan.verified) {
    repair.write().save(file);
    repair.search.verify(repair.runner(torch::jit::load(file, script.device)), "the written model");
  }
  if (plan.verified) detail::write_file(arguments.output, file.view());
  console(arguments) << plan << std::flush;
  if (plan.verified && !arguments.json.empty()) write(arguments.json, plan.to_json());
  return plan.verified ? kOk : kFinding;
}

int compile_package(const Arguments& /*arguments*/) {
  throw Error("Inductor needs Python: install halfwatch with pip, whose command has 'compile'");
}

int show_report(const Arguments& arguments) {
  return Presenter(arguments).present(Report::load(arguments.files.at(0)));
}

int diff_reports(const Arguments& arguments) {
  const Report a = Report::load(arguments.files.at(0));
  const Report b = Report::load(arguments.files.at(1));
  const auto difference = arguments.tolerance ? diff(a, b, *arguments.tolerance) : diff(a, b);
  if (difference) {
    std::cout << *difference;
    return kFinding;
  }
  const bool whole = a.unobserved().empty() && b.unobserved().empty();
  std::cout << "halfwatch: the runs agree" << (whole ? "" : " as far as they were observed")
            << '\n';
  return whole ? kOk : kUnobserved;
}

int merge_reports(const Arguments& arguments) {
  std::vector<Report> reports;
  reports.reserve(arguments.files.size());
  for (const std::string& file : arguments.files) reports.push_back(Report::load(file));
  return Presenter(arguments).present(merge(reports));
}

int replay_capture(const Arguments& arguments) {
  const Replay replayed = replay(arguments.files.at(0));
  console(arguments) << replayed << std::flush;
  save(arguments, replayed.report);
  return replayed.reproduced ? kFinding : kOk;
}

int execute_program(const Arguments& arguments) {
  if (arguments.json == "-" || arguments.html == "-")
    throw Error("exec leaves standard output to the program; give --json and --html a file");
  const Presenter presenter(arguments, std::cerr);
  const Execution execution = execute(arguments.files, arguments.options);
  try {
    if (!execution.report) throw Error("nothing was watched: " + execution.why_unwatched);
    const Status status = presenter.present(*execution.report);
    if (!execution.failure) return status;
    std::cerr << fmt::format("halfwatch: the program failed with status {}\n", *execution.failure);
  } catch (const Error& error) {
    if (!execution.failure) throw;
    std::cerr << "halfwatch: " << detail::printable(error.what()) << '\n';
  }
  return *execution.failure;
}

}  // namespace halfwatch::cli
