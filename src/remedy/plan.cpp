// Plans as JSON and as text.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/remedy.h>

#include <algorithm>
#include <ostream>

#include "core/files.h"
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

Plan plan_of(const detail::Parsed& document) {
  Plan plan;
  plan.verified = detail::optional_field<bool>(document, "verified").value_or(false);
  plan.reason = detail::optional_field<std::string>(document, "reason").value_or("");
  plan.error = detail::optional_field<double>(document, "error");
  plan.passes = detail::optional_field<int>(document, "passes").value_or(0);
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
  if (!plan.verified && !plan.reason.empty()) {
    line(fmt::format("halfwatch: no plan helps: {}", plan.reason));
  } else {
    const std::string proof =
        plan.verified ? fmt::format("ok and {:.2g}% from a wide run, found in {} passes",
                                    100 * plan.error.value_or(0), plan.passes)
                      : "not verified";
    line(fmt::format("halfwatch: {} {} to compute in fp32; {}", plan.size(),
                     plan.size() == 1 ? "site" : "sites", proof));
  }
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
    line(fmt::format("  {:<7} {}: {}", std::exchange(label, ""),
                     module.empty() ? "(top level)" : module, fmt::join(ops, " ")));
  }
  if (!all_ops.empty()) line(fmt::format("  ops     {}", fmt::join(all_ops, " ")));
  return out;
}

}  // namespace halfwatch
