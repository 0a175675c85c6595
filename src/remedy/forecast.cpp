// forecast(): a simulation gives the headroom. Where the narrow program can really be run, that run
// gives the verdict.

#include <ATen/TensorOperators.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>

#include "core/cause.h"
#include "core/data.h"
#include "naming/module_index.h"
#include "remedy/simulation.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

/// Of a weight or an input that the cast itself would ruin, or a value that the model keeps wide.
bool is_about_conversion(const Finding& finding) {
  return finding.outputs.empty() &&
         (finding.kind == Kind::overflow || finding.kind == Kind::underflow);
}

/// The same paths, for weights that have other storages now.
Modules renamed(const ModuleIndex& index,
                std::map<const ModuleIndex::Weight*, at::Tensor> weights) {
  return Modules(ModuleTree{index.naming(), index.modules(),
                            [weights = std::move(weights)] {
                              ModuleTree::Tensors named;
                              for (const auto& [old, tensor] : weights)
                                named.emplace_back(old->name, tensor);
                              return named;
                            },
                            index.script_class()});
}

/// Calls `fn` with narrow values in the tensors that it reads, which then get their own back.
Report with_narrow_call(const Report& simulated, const Computation& fn, c10::ScalarType target,
                        Options options, const Footprint& footprint) {
  const auto index = ModuleIndex::of(options.model);
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [tensor, own] : swapped) tensor.set_data(own);
  });
  std::map<const ModuleIndex::Weight*, at::Tensor> weights;
  for (const at::Tensor& tensor : footprint.read()) {
    const c10::InferenceMode as_it_was_made(tensor.is_inference());
    const HideHook hidden;
    if (const auto* weight = index->find(tensor)) weights[weight] = tensor;
    swapped.emplace_back(tensor, tensor.variable_data());
    tensor.set_data(tensor.variable_data().to(target));
  }
  options.model = renamed(*index, std::move(weights));
  try {
    return with_real_run(simulated, run(fn, std::move(options), {}).report, "");
  } catch (const std::exception& error) {
    return with_real_run(simulated, last_report(), cause_of(error));
  }
}

}  // namespace

bool wants_one_dtype(std::string_view op) {
  return (facts_of(without_namespace(op)) & (kMixes | kAttention | kNormalizes)) != 0;
}

bool loses_small_values(const at::Tensor& tensor, c10::ScalarType dtype) {
  constexpr double kCoarse = 50;      // steps; below that, rounding may cost a value 1%
  constexpr double kByChance = 1e-3;  // of ordinary weights, about a tenth as many are that small
  if (!tensor.is_floating_point() || !is_plain(tensor) || tensor.is_meta() || !format_of(dtype))
    return false;
  const NoHookGuard no_hook;
  const at::Tensor values = tensor.itemsize() == 1 ? tensor.to(at::kFloat) : tensor;
  const at::Tensor small =
      values.masked_select(values.abs() < kCoarse * limits(dtype).min_subnormal);
  const auto changed = (small.to(dtype).to(small.scalar_type()) != small).sum().item<double>();
  return changed > kByChance * static_cast<double>(tensor.numel());
}

Report with_real_run(const Report& simulated, const Report& real, const std::string& thrown,
                     bool saw_casts) {
  const std::string& target = simulated.target();
  if (thrown.empty() && std::ranges::count(real.sites(), target, &Site::dtype) == 0)
    return simulated;
  ReportData data = ReportData::of(real);
  const ReportData& wide = ReportData::of(simulated);
  data.target = target;
  if (wide.counts.observed > 0) {
    data.sites = wide.sites;
    data.counts.dropped_sites = wide.counts.dropped_sites;
  }
  std::vector<Finding> findings;
  if (!saw_casts) {
    std::ranges::copy_if(wide.findings, std::back_inserter(findings), is_about_conversion);
    std::ranges::copy_if(wide.notes, std::back_inserter(data.notes), is_about_conversion);
  }
  const bool explained = !findings.empty();
  std::ranges::copy_if(real.findings(), std::back_inserter(findings), [&](const Finding& one) {
    return !explained || one.kind != Kind::bad_input;
  });
  data.findings = std::move(findings);
  if (!thrown.empty() && data.findings.empty()) {
    add_unobserved(data, {fmt::format("the run in {}", target), "it threw: " + thrown, 1});
    data.allow_unobserved = false;
  }
  return seal(std::move(data));
}

Report forecast(const Computation& fn, c10::ScalarType target, Options options, Casts casts) {
  if (!ModuleIndex::of(options.model) || casts == Casts::narrowed || c10::elementSize(target) != 2)
    return simulate(fn, target, std::move(options), casts);
  // Only at the end is it known whose findings count.
  const auto callback = std::exchange(options.callback, {});
  const OnFinding reaction = std::exchange(options.on_finding, OnFinding::record);
  Footprint footprint;
  Options uncaptured = options;
  uncaptured.capture_dir.clear();
  Report report = simulate(fn, target, std::move(uncaptured), casts, &footprint);
  // State that the call has left behind, such as a cache, could not be put back after a second.
  if (footprint.repeatable())
    report = with_narrow_call(report, fn, target, std::move(options), footprint);
  if (callback) std::ranges::for_each(report.findings(), callback);
  if (const auto& first = report.first(); first && reaction == OnFinding::raise)
    throw FindingError(*first);
  return report;
}

}  // namespace halfwatch::detail
