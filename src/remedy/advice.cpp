#include "remedy/advice.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "naming/filters.h"

namespace halfwatch::detail {
namespace {

using PathParts = std::vector<std::string>;

bool is_index(const std::string& part) {
  return part.find_first_not_of("0123456789") == std::string::npos;
}

PathParts parts_of(std::string_view path) {
  PathParts parts;
  for (const auto part : std::views::split(path, '.')) parts.emplace_back(part.begin(), part.end());
  return parts;
}

/// The last name that is no index.
std::string kind_of(const std::string& module) {
  const PathParts parts = parts_of(module);
  const auto name = std::find_if_not(parts.rbegin(), parts.rend(), is_index);
  return name == parts.rend() ? "" : *name;
}

/// A wildcard, and the names with which all the paths end.
std::string pattern_of(const std::set<std::string>& paths) {
  if (paths.size() == 1) return *paths.begin();
  PathParts end = parts_of(*paths.begin());
  for (const std::string& path : paths) {
    const PathParts parts = parts_of(path);
    const auto differs = std::mismatch(end.rbegin(), end.rend(), parts.rbegin(), parts.rend());
    end.erase(end.begin(), differs.first.base());
  }
  std::string shared = fmt::format("*.{}", fmt::join(end, "."));
  const auto matches = [&](const std::string& path) { return glob(shared, path); };
  if (!std::ranges::all_of(end, is_index) && std::ranges::all_of(paths, matches)) return shared;
  // Such as the elements of one list, or a module and its namesakes below it.
  std::set<std::string> patterns;
  for (const std::string& path : paths) patterns.insert(without_numbers(path));
  return fmt::format("{}", fmt::join(patterns, " "));
}

int64_t count_matches(const std::string& patterns, const std::set<std::string>& modules) {
  return std::ranges::count_if(modules, [&](const std::string& module) {
    return std::ranges::any_of(std::views::split(patterns, ' '), [&](const auto& part) {
      const std::string pattern(part.begin(), part.end());
      // A trailing wildcard stands for an index, and not for what lies below it.
      return pattern.ends_with('*') ? without_numbers(module) == pattern : glob(pattern, module);
    });
  });
}

}  // namespace

std::string without_numbers(std::string_view module) {
  PathParts parts = parts_of(module);
  std::ranges::replace_if(parts, is_index, "*");
  return fmt::format("{}", fmt::join(parts, "."));
}

std::vector<Plan::Advice> advise(const std::vector<Kept>& kept,
                                 const std::set<std::string>& modules) {
  std::vector<Plan::Advice> advice;
  std::vector<std::set<std::string>> paths;
  std::map<std::pair<std::string, std::string>, size_t> places;
  std::map<std::string, std::string> first_lines;
  std::set<size_t> precautions;
  for (const Kept& one : kept) {
    // The top level has no name to go by, so each of its lines stands alone.
    const std::string& line = one.module.empty()
                                  ? one.source
                                  : first_lines.try_emplace(one.module, one.source).first->second;
    const auto [place, added] = places.try_emplace({kind_of(one.module), line}, advice.size());
    if (added) {
      advice.push_back({.modules = {}, .ops = {}, .source = line, .why = {}});
      paths.emplace_back();
    }
    Plan::Advice& into = advice[place->second];
    paths[place->second].insert(one.module);
    if (!one.op.empty() && std::ranges::find(into.ops, one.op) == into.ops.end())
      into.ops.push_back(one.op);
    if (into.why.empty()) into.why = one.why;
    if (one.precaution) precautions.insert(place->second);
  }
  for (size_t i = 0; i < advice.size(); ++i) {
    if (precautions.contains(i)) {
      advice[i].why += advice[i].why.empty() ? "" : "; ";
      advice[i].why += "on another input, an outlier can arise in any layer";
    }
    advice[i].modules = pattern_of(paths[i]);
    advice[i].count = std::ssize(paths[i]);
    advice[i].matched = std::max(advice[i].count, count_matches(advice[i].modules, modules));
  }
  return advice;
}

}  // namespace halfwatch::detail
