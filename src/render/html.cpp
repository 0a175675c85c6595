#include <halfwatch/report.h>

#include <cmath>
#include <map>

#include "core/format.h"
#include "render/json.h"
#include "render/page.h"
#include "render/wording.h"
#include "render/words.h"

namespace halfwatch {
namespace {

using detail::Json;

/// Strings that recur in thousands of rows are sent once.
class Strings {
 public:
  size_t id(const std::string& text) {
    const auto [entry, added] = ids_.try_emplace(text, ids_.size());
    if (added) list.push_back(detail::printable(text));
    return entry->second;
  }
  std::vector<std::string> list;

 private:
  std::map<std::string, size_t> ids_;
};

Json rounded(double value) {
  return std::isnan(value) ? Json() : Json(std::strtod(detail::number(value).c_str(), nullptr));
}

Json page_history(const Report& report) {
  const std::vector<Trend> trends = report.trends();
  Json modules = Json::array();
  for (const History& module : report.history()) {
    Json bits = Json::array();
    for (const double headroom : module.headroom)
      bits.push_back(std::isinf(headroom) ? Json() : Json(headroom));
    const auto trend = std::ranges::find(trends, module.scope, &Trend::scope);
    modules.push_back({{"scope", detail::printable(module.scope)},
                       {"steps", module.steps},
                       {"bits", bits},
                       {"trend", trend == trends.end() ? Json()
                                                       : Json::array({trend->step, trend->headroom,
                                                                      trend->overflow_step})}});
  }
  return modules;
}

Json page_data(const Report& report) {
  Strings strings;
  Json rows = Json::array();
  Json formats = Json::object();
  const auto add_format = [&](const std::string& name) {
    if (const detail::Limits* format = detail::limits(name)) formats[name] = format->max;
  };
  add_format(report.target());
  for (const OpRecord& op : report.ops()) {
    for (const TensorSummary& output : op.outputs) {
      const Stats s = output.stats.value_or(Stats());
      if (!formats.contains(output.dtype)) add_format(output.dtype);
      rows.push_back({op.index, strings.id(op.op), strings.id(op.scope), strings.id(output.dtype),
                      strings.id(detail::type_of(output)), rounded(s.min), rounded(s.max), s.numel,
                      s.zeros, s.nan, s.pos_inf, s.neg_inf});
    }
  }
  Json findings = Json::array();
  for (const Finding& finding : report.findings()) {
    Json trail = Json::array();
    for (const OpRecord& op : finding.trail) trail.push_back(op.index);
    findings.push_back({{"index", finding.index},
                        {"kind", to_string(finding.kind)},
                        {"op", detail::printable(finding.op)},
                        {"scope", detail::printable(finding.scope)},
                        {"remedy", detail::printable(finding.remedy)},
                        {"true_max", rounded(finding.true_max.value_or(std::nan("")))},
                        {"trail", trail}});
  }
  std::vector<Site> modules = report.modules();
  for (Site& module : modules) module.scope = detail::printable(module.scope);
  const auto [headline, facts, rest] = detail::sections_of(report);
  return {{"ok", report.ok()},
          {"headline", headline},
          {"facts", facts},
          {"rest", rest},
          {"target", report.target()},
          {"dropped", report.counts().dropped_ops},
          {"limits", formats},
          {"findings", findings},
          {"modules", detail::json_of(modules)},
          {"history", page_history(report)},
          {"strings", strings.list},
          {"rows", rows}};
}

}  // namespace

std::string Report::to_html() const {
  // The data is the only part that varies. With no "<" in it, it cannot end its script element.
  std::string data;
  for (const char c : detail::write_document(page_data(*this), -1)) {
    if (c == '<') {
      data += "\\u003c";
    } else {
      data += c;
    }
  }
  constexpr std::string_view kPlace = "/*DATA*/";
  std::string page(detail::kPage);
  return page.replace(page.find(kPlace), kPlace.size(), data);
}

}  // namespace halfwatch
