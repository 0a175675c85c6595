#include "naming/filters.h"

#include <fmt/format.h>
#include <halfwatch/options.h>

#include <algorithm>
#include <ranges>

#include "core/formula.h"
#include "core/name.h"
#include "ops/op.h"

namespace halfwatch::detail {
namespace {

bool covers(std::string_view pattern, std::string_view scope) {
  for (; !scope.empty(); scope = parent_of(scope)) {
    if (glob(pattern, scope)) return true;
  }
  return glob(pattern, "");
}

bool names(std::string_view pattern, std::string_view op) {
  if (glob(pattern, op) || (op.ends_with('_') && glob(pattern, op.substr(0, op.size() - 1))))
    return true;
  if (!op.starts_with(kFused)) return false;
  return std::ranges::any_of(std::views::split(without_namespace(op), '+'), [&](const auto& one) {
    return glob(pattern, "aten::" + std::string(one.begin(), one.end()));
  });
}

}  // namespace

// fnmatch would give a meaning to the brackets and backslashes that module names may hold.
bool glob(std::string_view pattern, std::string_view text) {
  size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == text;
  if (!text.starts_with(pattern.substr(0, star))) return false;
  text.remove_prefix(star);
  while (true) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == std::string_view::npos) return text.ends_with(pattern);
    const size_t found = text.find(pattern.substr(0, star));
    if (found == std::string_view::npos) return false;
    text.remove_prefix(found + star);
  }
}

std::string checked_op_pattern(std::string_view op, std::string_view where) {
  if (op.empty()) throw Error(fmt::format("{}: the op is empty", where));
  if (op.find('.') != std::string_view::npos) {
    throw Error(fmt::format(
        "{}: '{}' is not an op name: leave out an overload, and write a module as '@{}'", where, op,
        op));
  }
  const bool bare = op.find("::") == std::string_view::npos && !op.starts_with('*');
  const bool is_onnx = op.front() >= 'A' && op.front() <= 'Z';
  std::string name = fmt::format("{}{}", !bare ? "" : is_onnx ? kOnnx : "aten::", op);
  if (name.starts_with("aten::") && name.find('*') == std::string::npos && !op_exists(name)) {
    throw Error(fmt::format("{}: there is no op {} (a module is written '@{}')", where, name, op));
  }
  return name;
}

Rules::Rules(std::string_view option, const std::vector<std::string>& rules) : option_(option) {
  for (const std::string& text : rules) {
    const size_t at = text.find('@');
    const std::string op = text.substr(0, at);
    const std::string scope = at == std::string::npos ? "*" : text.substr(at + 1);
    if (text.empty() || scope.empty()) {
      throw Error(fmt::format("option {}: '{}' is not 'op', '@scope' or 'op@scope'", option, text));
    }
    rules_.push_back(
        {text, op.empty() ? "*" : checked_op_pattern(op, fmt::format("option {}", option)), scope});
  }
}

bool Rules::uses_scopes() const {
  return std::ranges::any_of(rules_, [](const Rule& rule) { return rule.scope != "*"; });
}

bool Rules::match(std::string_view op, std::string_view scope) {
  bool any = false;
  for (Rule& rule : rules_) {
    if (names(rule.op, op) && covers(rule.scope, scope)) {
      rule.hit = any = true;
    }
  }
  return any;
}

std::vector<std::string> Rules::unmatched() const {
  std::vector<std::string> texts;
  for (const Rule& rule : rules_) {
    if (!rule.hit) texts.push_back(fmt::format("{} '{}'", option_, rule.text));
  }
  return texts;
}

bool matches_rule(const std::string& rule, const Finding& finding) {
  try {
    return rule == finding.op || Rules("rule", {rule}).match(finding.op, finding.scope);
  } catch (const Error&) {  // Watch::record takes any name
    return false;
  }
}

}  // namespace halfwatch::detail
