// Plans as JSON and as text.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/remedy.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <ostream>

#include "core/files.h"
#include "core/name.h"
#include "remedy/advice.h"
#include "render/document.h"
#include "render/words.h"

namespace halfwatch {
namespace {

constexpr int kVersion = 1;

void add_once(std::vector<std::string>& list, const std::string& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

Plan::Entry entry_of(const detail::Parsed& json) {
  if (!json.is_object()) throw Error(R"(it is not an object with "scope" and "op")");
  for (const auto& item : json.items()) {
    if (item.key() != "scope" && item.key() != "op" && item.key() != "after") {
      throw Error(fmt::format("'{}' is not one of scope, op and after", item.key()));
    }
  }
  return {detail::field<std::string>(json, "scope"), detail::field<std::string>(json, "op"),
          detail::optional_field<std::string>(json, "after")};
}

using Texts = std::vector<std::string>;

Plan::Advice advice_of(const detail::Parsed& json) {
  using detail::field;
  return {field<std::string>(json, "modules"), field<Texts>(json, "ops"),
          field<std::string>(json, "source"),  field<std::string>(json, "why"),
          field<int64_t>(json, "count"),       field<int64_t>(json, "matched")};
}

Plan::Submodule submodule_of(const detail::Parsed& json) {
  using detail::field;
  return {field<std::string>(json, "path"), field<bool>(json, "wide"),
          field<std::string>(json, "inputs"), field<std::string>(json, "outputs"),
          field<std::string>(json, "why")};
}

Plan::Rescaling rescaling_of(const detail::Parsed& json) {
  using detail::field;
  Plan::Rescaling rescaling{
      .headroom_before = detail::optional_field<double>(json, "headroom_before"),
      .headroom_after = detail::optional_field<double>(json, "headroom_after")};
  for (const detail::Parsed& one : detail::member(json, "tensors")) {
    rescaling.tensors.push_back({field<std::string>(one, "name"), field<std::string>(one, "module"),
                                 field<bool>(one, "weight"), field<int>(one, "exponent"),
                                 field<double>(one, "headroom_before"),
                                 field<double>(one, "headroom_after")});
  }
  for (const detail::Parsed& one : detail::member(json, "multiplications")) {
    rescaling.multiplications.push_back(
        {field<std::string>(one, "tensor"), field<std::string>(one, "module"),
         field<std::string>(one, "reader"), field<double>(one, "factor"),
         field<std::string>(one, "dtype")});
  }
  return rescaling;
}

detail::Json json_of(const Plan::Rescaling& rescaling) {
  detail::Json json{{"headroom_before", detail::or_null(rescaling.headroom_before)},
                    {"headroom_after", detail::or_null(rescaling.headroom_after)},
                    {"tensors", detail::Json::array()},
                    {"multiplications", detail::Json::array()}};
  for (const Plan::ScaledTensor& one : rescaling.tensors) {
    json["tensors"].push_back({{"name", one.name},
                               {"module", one.module},
                               {"weight", one.weight},
                               {"exponent", one.exponent},
                               {"headroom_before", one.headroom_before},
                               {"headroom_after", one.headroom_after}});
  }
  for (const Plan::Multiplication& one : rescaling.multiplications) {
    json["multiplications"].push_back({{"tensor", one.tensor},
                                       {"module", one.module},
                                       {"reader", one.reader},
                                       {"factor", one.factor},
                                       {"dtype", one.dtype}});
  }
  return json;
}

std::string counted(size_t count, std::string_view what) {
  return fmt::format("{} {}{}", count, what, count == 1 ? "" : "s");
}

std::string scaled_tensors(const Plan::Rescaling& rescaling) {
  const size_t weights = std::ranges::count_if(rescaling.tensors, &Plan::ScaledTensor::weight);
  std::string text = fmt::format("{} and {}", counted(weights, "weight"),
                                 counted(rescaling.tensors.size() - weights, "activation"));
  if (!rescaling.headroom_before || !rescaling.headroom_after) return text;
  return fmt::format("{}; the least headroom goes from {:.1f} to {:.1f} bits", text,
                     *rescaling.headroom_before, *rescaling.headroom_after);
}

/// The same op in each layer has one line.
Texts inserted(const Plan::Rescaling& rescaling) {
  std::map<std::string, std::vector<int>> places;
  for (const Plan::Multiplication& one : rescaling.multiplications) {
    places[fmt::format("in {} at {}{}{}", one.dtype, detail::without_namespace(one.reader),
                       one.module.empty() ? "" : " in ", detail::without_numbers(one.module))]
        .push_back(std::ilogb(one.factor));
  }
  Texts lines;
  for (const auto& [place, bits] : places) {
    const auto [least, most] = std::ranges::minmax(bits);
    lines.push_back(fmt::format("{} {}, by 2^{}{}", counted(bits.size(), "multiplication"), place,
                                least, least == most ? "" : fmt::format(" to 2^{}", most)));
  }
  return lines;
}

bool is_of_onnx(const Plan& plan) {
  return plan.block_list ||
         (!plan.entries.empty() && plan.entries[0].op.starts_with(detail::kOnnx));
}

std::string headline(const Plan& plan) {
  if (!plan.verified && !plan.reason.empty()) {
    return plan.dtype.empty() ? "no plan helps: " + plan.reason
                              : fmt::format("no repair for {}: {}", plan.dtype, plan.reason);
  }
  const char* const unit = plan.submodules ? "module" : is_of_onnx(plan) ? "node" : "site";
  const std::string sites = counted(plan.size(), unit);
  if (!plan.verified) return sites + " to compute in fp32; not verified";
  if (!plan.error) return sites + " to compute in fp32; verified, with no record of its error";
  const double percent = 100 * *plan.error;
  if (plan.dtype.empty()) {
    return fmt::format("{} to compute in fp32; {}{:.2g}% from a wide run, found in {} passes",
                       sites, plan.warnings.empty() ? "ok and " : "", percent, plan.passes);
  }
  return fmt::format("{} for {}, with {} in fp32; {:.2g}% from the fp32 model",
                     plan.rescaling ? "rescaled" : "repaired", plan.dtype, sites, percent);
}

std::string narrow_shares(const Plan& plan) {
  std::vector<std::string> shares;
  const auto add = [&](const std::optional<double>& share, const char* what) {
    // Rounded down, so that 100% means all.
    if (share) shares.push_back(fmt::format("{:g}% of {}", std::floor(1000 * *share) / 10, what));
  };
  add(plan.narrow_weights, "the weights");
  add(plan.narrow_matmuls, "the matmul work");
  return fmt::format("{}", fmt::join(shares, ", "));
}

std::string action(const Plan::Advice& advice) {
  std::vector<std::string_view> ops;
  ops.reserve(advice.ops.size());
  for (const std::string& op : advice.ops) ops.push_back(detail::without_namespace(op));
  std::string text = ops.empty()
                         ? (advice.modules.empty() ? "(top level)" : advice.modules) + " in fp32"
                     : advice.modules.empty()
                         ? fmt::format("{} in fp32", fmt::join(ops, ", "))
                         : fmt::format("{} in fp32: {}", advice.modules, fmt::join(ops, ", "));
  if (advice.matched > 1) text += fmt::format(" ({} of {} modules)", advice.count, advice.matched);
  return advice.source.empty() ? text : fmt::format("{}   {}", text, advice.source);
}

Plan plan_of(const detail::Parsed& document) {
  Plan plan;
  plan.verified = detail::optional_field<bool>(document, "verified").value_or(false);
  plan.reason = detail::optional_field<std::string>(document, "reason").value_or("");
  plan.error = detail::optional_field<double>(document, "error");
  plan.passes = detail::optional_field<int>(document, "passes").value_or(0);
  plan.dtype = detail::optional_field<std::string>(document, "dtype").value_or("");
  plan.narrow_weights = detail::optional_field<double>(document, "narrow_weights");
  plan.narrow_matmuls = detail::optional_field<double>(document, "narrow_matmuls");
  plan.warnings = detail::optional_field<Texts>(document, "warnings").value_or(Texts());
  plan.covered = detail::optional_field<Texts>(document, "covered").value_or(Texts());
  plan.block_list = detail::optional_field<Texts>(document, "block_list");
  if (document.contains("rescaling")) plan.rescaling = rescaling_of(document.at("rescaling"));
  if (document.contains("submodules")) {
    plan.submodules.emplace();
    for (const detail::Parsed& submodule : document.at("submodules"))
      plan.submodules->push_back(submodule_of(submodule));
  }
  if (document.contains("advice")) {
    for (const detail::Parsed& advice : document.at("advice"))
      plan.advice.push_back(advice_of(advice));
  }
  const detail::Parsed& entries = detail::member(document, "entries");
  if (!entries.is_array()) throw Error("'entries' has the wrong type");
  for (const detail::Parsed& entry : entries) {
    try {
      plan.entries.push_back(entry_of(entry));
    } catch (const Error& error) {
      throw Error(fmt::format("entry {}: {}", plan.size() + 1, error.what()));
    }
  }
  return plan;
}

}  // namespace

std::string Plan::to_json() const {
  detail::Json document = detail::new_document("plan", kVersion);
  document["verified"] = verified;
  document["reason"] = reason;
  document["error"] = detail::or_null(error);
  document["passes"] = passes;
  if (!dtype.empty()) {
    document["dtype"] = dtype;
    document["narrow_weights"] = detail::or_null(narrow_weights);
    document["narrow_matmuls"] = detail::or_null(narrow_matmuls);
  }
  if (!warnings.empty()) document["warnings"] = warnings;
  if (!covered.empty()) document["covered"] = covered;
  if (block_list) document["block_list"] = *block_list;
  if (rescaling) document["rescaling"] = json_of(*rescaling);
  if (submodules) {
    detail::Json& changed = document["submodules"] = detail::Json::array();
    for (const Submodule& one : *submodules) {
      changed.push_back({{"path", one.path},
                         {"wide", one.wide},
                         {"inputs", one.inputs},
                         {"outputs", one.outputs},
                         {"why", one.why}});
    }
  }
  for (const Advice& one : advice) {
    document["advice"].push_back({{"modules", one.modules},
                                  {"ops", one.ops},
                                  {"source", one.source},
                                  {"why", one.why},
                                  {"count", one.count},
                                  {"matched", one.matched}});
  }
  detail::Json& list = document["entries"] = detail::Json::array();
  for (const Entry& entry : entries) {
    list.push_back({{"scope", entry.scope}, {"op", entry.op}});
    if (entry.after) list.back()["after"] = *entry.after;
  }
  return detail::write_document(document, 2);
}

Plan Plan::from_json(std::string_view json) {
  Plan plan;
  detail::read_document(json, "plan", kVersion,
                        [&](const detail::Parsed& document) { plan = plan_of(document); });
  return plan;
}

Plan Plan::load(const std::filesystem::path& path) { return detail::load_json(path, from_json); }

void Plan::save(const std::filesystem::path& path) const { detail::write_file(path, to_json()); }

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  const auto line = [&](const std::string& text) { out << detail::printable(text) << '\n'; };
  const auto row = [&](std::string_view label, const std::string& text) {
    if (!text.empty()) line(fmt::format("  {:<7} {}", label, text));
  };
  line("halfwatch: " + headline(plan));
  row("narrow", narrow_shares(plan));
  if (plan.rescaling) {
    row("scaled", scaled_tensors(*plan.rescaling));
    const char* label = "added";
    for (const std::string& text : inserted(*plan.rescaling)) row(std::exchange(label, ""), text);
  }
  for (const Plan::Advice& advice : plan.advice) {
    row("keep", action(advice));
    row("", advice.why);
  }
  row("covers", fmt::format("{}", fmt::join(plan.covered, "; ")));
  for (const std::string& warning : plan.warnings) row("warning", warning);
  if (plan.block_list) out << "  block list: " << detail::write_document(*plan.block_list, -1);
  if (plan.submodules || is_of_onnx(plan)) return out;
  std::vector<std::string> modules;
  std::vector<std::string> all_ops;
  for (const Plan::Entry& entry : plan.entries) {
    add_once(modules, entry.scope);
    add_once(all_ops, entry.op);
  }
  const char* label = "modules";
  for (const std::string& module : modules) {
    std::vector<std::string> ops;
    for (const Plan::Entry& entry : plan.entries) {
      if (entry.scope == module) add_once(ops, entry.op);
    }
    row(std::exchange(label, ""),
        fmt::format("{}: {}", module.empty() ? "(top level)" : module, fmt::join(ops, " ")));
  }
  row("ops", fmt::format("{}", fmt::join(all_ops, " ")));
  return out;
}

}  // namespace halfwatch
