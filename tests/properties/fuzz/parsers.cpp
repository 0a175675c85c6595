#include "parsers.h"

#include <halfwatch/remedy.h>

#include <array>
#include <filesystem>
#include <regex>
#include <sstream>

#include "core/files.h"
#include "inputs/arrays.h"
#include "inputs/made_up.h"
#include "inputs/pickle.h"
#include "naming/filters.h"
#include "naming/python_lines.h"
#include "render/words.h"

namespace halfwatch::fuzz {
namespace {

using Seeds = std::vector<std::string>;

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

Seeds fixtures(std::string_view suffix) {
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(HALFWATCH_FIXTURES)) {
    if (entry.path().string().ends_with(suffix)) files.push_back(entry);
  }
  std::ranges::sort(files);
  Seeds seeds;
  for (const auto& file : files) seeds.push_back(detail::read_file(file, detail::kLargestJson));
  return seeds;
}

void check_report(std::string_view bytes) {
  const Report report = Report::from_json(bytes);
  const std::string json = report.to_json();
  require(Report::from_json(json).to_json() == json, "a report survives being saved");
  require((report.to_text() + report.to_table()).find('\x1b') == std::string::npos,
          "its text holds no escape");
  require(!report.to_html().empty(), "it has a picture");
}

void check_plan(std::string_view bytes) {
  const Plan plan = Plan::from_json(bytes);
  require(Plan::from_json(plan.to_json()).entries == plan.entries, "a plan survives being saved");
}

void check_sizes(const inputs::NamedTensors& tensors, size_t most_elements) {
  size_t elements = 0;
  for (const auto& [name, tensor] : tensors) {
    require(tensor.is_contiguous(), "a tensor is contiguous");
    elements += tensor.numel();
  }
  require(elements <= most_elements, "every element comes from the file");
}

void check_npy(std::string_view bytes) {
  check_sizes({{"", inputs::parse_npy(bytes)}}, bytes.size());
}

void check_npz(std::string_view bytes) {
  constexpr size_t kMostDeflated = 1032;
  check_sizes(inputs::parse_npz(bytes), bytes.size() * kMostDeflated);
}

void check_safetensors(std::string_view bytes) {
  check_sizes(inputs::parse_safetensors(bytes), bytes.size());
}

void check_pickle(std::string_view bytes) {
  const std::string plain = inputs::with_plain_dicts(bytes);
  require(inputs::with_plain_dicts(plain) == plain, "nothing is left to rewrite");
}

void check_made_up(std::string_view bytes) {
  constexpr int kMost = 4096;
  const auto tensor = inputs::made_up(std::string(bytes), kMost);
  if (!tensor) throw Error("it is no shape");
  require(tensor->numel() <= kMost, "it keeps to the limit");
}

/// A rule, a line break and a scope.
void check_rule(std::string_view bytes) {
  const std::string rule(bytes.substr(0, std::min<size_t>(bytes.find('\n'), 24)));
  const std::string scope(bytes.substr(std::min(bytes.size(), rule.size() + 1), 24));
  // The same rule as a regular expression, which takes exponential time in the number of stars.
  std::string expression;
  for (const unsigned char c : rule) {
    std::ostringstream code;
    code << "\\x" << std::hex << c / 16 << c % 16;
    expression += c == '*' ? R"([\s\S]*)" : code.str();
  }
  if (std::ranges::count(rule, '*') <= 4) {
    require(detail::glob(rule, scope) == std::regex_match(scope, std::regex(expression)),
            "a wildcard matches any text");
  }
  detail::Rules rules("allow", {rule});
  const bool matched = rules.match("aten::pow", scope);
  require(rules.unmatched().empty() == matched, "a rule is unmatched until it matches");
}

void check_traced(std::string_view bytes) {
  const std::vector<std::string> lines = detail::traced_lines(bytes);
  if (lines.empty()) throw Error("it is no stack");
  for (const std::string& line : lines)
    require(std::isdigit(line.back()) != 0 && !line.ends_with(":0"), "a frame has a line number");
}

void check_printable(std::string_view bytes) {
  const std::string safe = detail::printable(bytes);
  require(detail::printable(safe) == safe, "nothing is left to escape");
  require(std::ranges::none_of(safe, [](unsigned char c) { return c < 0x20; }), "no control code");
}

constexpr auto kParsers = std::to_array<Parser>({
    {"report", check_report, [] { return fixtures(".report.json"); }},
    {"plan", check_plan, [] { return fixtures(".plan.json"); }},
    {"npy", check_npy, [] { return fixtures(".npy"); }},
    {"npz", check_npz, [] { return fixtures(".npz"); }},
    {"safetensors", check_safetensors, [] { return fixtures(".safetensors"); }},
    {"pickle", check_pickle, [] { return fixtures(".pkl"); }},
    {"made_up", check_made_up,
     [] { return Seeds{"1x16", "2,3:int64:0..999", "2x8:fp16:-1e3..1.5", "4:bool:1"}; }},
    {"rule", check_rule,
     [] { return Seeds{"pow@*.norm\nblock.0.norm", "*a*b\naab", "@a.b\na.b.c"}; }},
    {"traced", check_traced,
     [] { return Seeds{"/x/torch/nn/a.py(12): forward\n/my (1)/b.py(3): <module>\n"}; }},
    {"printable", check_printable,
     [] { return Seeds{"caf\xc3\xa9 \xe2\x80\xaf \xf0\x9f\x99\x82"}; }},
});

}  // namespace

std::span<const Parser> parsers() { return kParsers; }

}  // namespace halfwatch::fuzz
