#include <halfwatch/detail/host.h>
#include <torch/version.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/checks.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "core/cause.h"
#include "core/option_table.h"
#include "inputs/dtypes.h"
#include "render/words.h"

namespace halfwatch::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  halfwatch run model.pt2 --dtype fp16 --input ids.pt --html report.html
  halfwatch repair model.pt2 -o fixed.pt2 --input short.pt --input long.pt
  halfwatch forecast model.onnx --input x.npz
  halfwatch compile model.pt2 -o package.pt2 && halfwatch run package.pt2 --input ids.pt
  halfwatch exec --baseline good.json -- ./server --port 8000

A model file is code: run only those you trust.
Exit status: 0 ok, 1 a finding or a regression, 2 misuse, 3 part of the work was not observed.)";

std::vector<std::filesystem::path> files_read(const Arguments& a) {
  std::vector<std::filesystem::path> read{a.model.path, a.plan, a.baseline};
  read.insert(read.end(), a.files.begin(), a.files.end());
  read.insert(read.end(), a.model.inputs.begin(), a.model.inputs.end());
  return read;
}

template <class Value>
CLI::Option* add(CLI::App& command, const Flag& flag, Value& value, const char* positional = "") {
  if constexpr (std::is_same_v<Value, bool>) {
    return command.add_flag(flag.names, value, flag.help);
  } else {
    return command.add_option(std::string(flag.names) + positional, value, flag.help)
        ->type_name(flag.placeholder);
  }
}

void add_outputs(CLI::App& command, Arguments& a) {
  add(command, kJsonFlag, a.json);
  add(command, kHtmlFlag, a.html);
}

void add_library_options(CLI::App& command, Options& options) {
  detail::for_each_option([&](const char* name, auto member, const char* what, const char* help) {
    auto& value = options.*member;
    using Value = std::remove_reference_t<decltype(value)>;
    std::string flag = std::string("--") + name;
    std::ranges::replace(flag, '_', '-');
    CLI::Option* option = nullptr;
    if constexpr (std::is_same_v<Value, bool>) {
      option = command.add_flag(flag, value, help);
    } else if constexpr (std::is_same_v<Value, decltype(Options::require_dtype)>) {
      option = command.add_option_function<std::string>(
          flag, [&value](const std::string& text) { value = inputs::dtype_named(text); }, help);
    } else {
      option = command.add_option(flag, value, help)->allow_extra_args(false);
      if (std::is_arithmetic_v<Value>) option->capture_default_str();
    }
    option->type_name(what)->group("Watching");
  });
}

void add_call(CLI::App& command, ModelArguments& m, const char* dtype_help) {
  command
      .add_option("model", m.path, "A TorchScript file; with the command from pip, other kinds too")
      ->required()
      ->type_name("FILE");
  add(command, kInputFlag, m.inputs, ",inputs");
  add(command, kDtypeFlag, m.dtype)->description(dtype_help);
  command.add_option("--device", m.device, "cpu, cuda or cuda:N")->capture_default_str();
  command.add_option("--method", m.method, "The method to call, or one of a package's models")
      ->capture_default_str();
  command.add_option("--seed", m.seed, "For made-up inputs")->capture_default_str();
}

void add_model(CLI::App& command, Arguments& a, const char* dtype_help = kDtypeFlag.help) {
  add_call(command, a.model, dtype_help);
  add_library_options(command, a.options);
}

void add_repair(CLI::App& command, Arguments& a) {
  add_call(command, a.model, "The format to repair it for: fp16 (default) or bf16");
  command.get_option("model")->description("TorchScript or an exported program in fp32, or ONNX");
  add(command, kOutputFlag, a.output)->required();
  add(command, kMarginBitsFlag, a.margin_bits);
  add(command, kRescaleFlag, a.rescale);
  add(command, kJsonFlag, a.json);
  add(command, kToleranceFlag, a.tolerance);
  command.footer("Give the inputs of several calls, one call after another.");
}

int main(int argc, char** argv) {
  // The command's own C++ frames are no lines of the user's.
  static const struct : detail::Host {
  } host;
  detail::set_host(&host);
  Arguments a;
  int (*action)(const Arguments&) = nullptr;
  CLI::App app("Names the first op that overflows or collapses to zero in fp16, bf16 or fp8.",
               "halfwatch");
  app.footer(kFooter);
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", "halfwatch " HALFWATCH_VERSION " for LibTorch " TORCH_VERSION);
  const auto command = [&](const char* name, auto* function, const char* help) -> CLI::App& {
    return *app.add_subcommand(name, help)->callback([&action, function] { action = function; });
  };
  const auto add_tolerance = [&](CLI::App& to, const char* help) {
    add(to, kToleranceFlag, a.tolerance)->description(help);
  };
  const auto add_files = [&](CLI::App& to, const char* name, int count) {
    to.add_option(name, a.files)->required()->expected(count)->type_name("FILE");
  };

  CLI::App& run = command("run", run_model,
                          "Watch TorchScript, an AOTInductor package, an exported program or ONNX");
  add_model(run, a);
  run.get_option("model")->description("A TorchScript, .pt2 or .onnx file");
  run.add_option("--plan", a.plan, "Apply a plan from 'halfwatch plan'")->type_name("FILE");
  CLI::App& forecast = command("forecast", forecast_model,
                               "Run a model as it is, and say what would fail in another format");
  add_model(forecast, a, "The format to forecast for: fp16 (default), bf16, fp8_e4m3fn, fp8_e5m2");
  forecast.add_flag("--narrow-casts", a.narrow_casts,
                    "Narrow the model's own casts to fp32 too, as ONNX converters do");
  CLI::App& compare =
      command("compare", compare_model,
              "Watch a model beside an fp64 shadow, which also finds precision loss");
  add_model(compare, a);
  add_tolerance(compare, "The relative error that ruins a result (default 0.1)");
  CLI::App& plan = command("plan", plan_model, "Find and verify the ops to keep in fp32");
  add_model(plan, a);
  add_tolerance(plan, "The relative error that the plan must reach (default 0.01)");
  add_outputs(plan, a);
  CLI::App& repair = command("repair", repair_model,
                             "Write a model that is right in fp16 or bf16, and needs no halfwatch");
  add_repair(repair, a);
  command("compile", compile_package, "Build an AOTInductor package with probes").prefix_command();
  CLI::App& show = command("show", show_report, "Print a saved report, or turn it into a picture");
  add_files(show, "report", 1);
  CLI::App& diff =
      command("diff", diff_reports, "Name the first op at which two saved reports part ways");
  add_files(diff, "reports", 2);
  add_tolerance(diff, "The share of an op's largest value that is no difference (default 0.05)");
  // Unless they are known, their values pass for further reports.
  const CLI::Option* saved_diff = diff.add_option("--json,--html")->group("")->expected(0, 1);
  CLI::App& merge = command("merge", merge_reports, "Merge the reports of several ranks or runs");
  add_files(merge, "reports", -1);
  CLI::App& replay = command("replay", replay_capture, "Run a captured op again, narrow and wide");
  add_files(replay, "capture", 1);
  add_outputs(replay, a);
  CLI::App& exec = command("exec", execute_program,
                           "Watch a LibTorch program that was not built for it, and report on "
                           "standard error");
  exec.add_option("command", a.files, "The program and its arguments, after --")->required();
  exec.positionals_at_end();
  add_library_options(exec, a.options);
  for (CLI::App* reporting : {&run, &forecast, &compare, &show, &merge, &exec}) {
    CLI::Option* const baseline = add(*reporting, kBaselineFlag, a.baseline);
    add(*reporting, kBaselineBitsFlag, a.baseline_bits)
        ->check(CLI::NonNegativeNumber)
        ->needs(baseline);
    add_outputs(*reporting, a);
    add(*reporting, kTableFlag, a.table);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& success) {
    return app.exit(success);
  } catch (const CLI::ParseError& error) {
    throw Error(std::string(error.what()) + "; see halfwatch --help");
  }
  if (!saved_diff->empty())
    throw Error("diff takes no --json or --html: it prints its answer, and exits 1 if they differ");
  if (run.parsed() || exec.parsed()) {
    a.json = for_this_rank(a.json);
    a.html = for_this_rank(a.html);
  }
  check_outputs(a.json, a.html, files_read(a));
  if (repair.parsed()) check_repair_outputs(a.output, a.json, files_read(a));
  if (action != nullptr) return action(a);
  std::cerr << app.help();
  return kMisuse;
}

}  // namespace
}  // namespace halfwatch::cli

int main(int argc, char** argv) {
  try {
    return halfwatch::cli::main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "halfwatch: " << halfwatch::detail::printable(halfwatch::detail::cause_of(error))
              << '\n';
    return halfwatch::cli::kMisuse;
  }
}
