#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <halfwatch/halfwatch.h>

#include <ostream>
#include <string>

namespace halfwatch {

/// Matches a report that is ok: `EXPECT_THAT(report, IsOk())`.
inline auto IsOk() { return ::testing::Property("ok", &Report::ok, true); }

namespace detail {

template <class Field, class Matcher>
auto first_finding(const char* name, Field Finding::* field, const Matcher& matcher) {
  return ::testing::Property("first", &Report::first,
                             ::testing::Optional(::testing::Field(name, field, matcher)));
}

struct MatchesRule {
  using is_gtest_matcher = void;

  bool MatchAndExplain(const Finding& finding, std::ostream* /*why*/) const {
    return matches_rule(rule, finding);
  }
  void DescribeTo(std::ostream* out) const { *out << "has an op that matches " << rule; }
  void DescribeNegationTo(std::ostream* out) const { *out << "has no op that matches " << rule; }

  std::string rule;
};

template <class Fn>
::testing::AssertionResult no_overflow(
    const char* code, Options options, Fn fn,
    std::source_location where = std::source_location::current()) {
  const auto verdict = [&](const Report& report) {
    if (report.ok()) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "Expected no finding in: " << code << "\n" << report;
  };
  Watch watch(std::move(options), where);
  try {
    [[maybe_unused]] const auto output = output_under(watch, fn);
    return verdict(watch.finish());
  } catch (...) {  // the exception goes on, and the report may explain it
    const Report report = watch.finish();
    if (report.first()) {
      ADD_FAILURE_AT(where.file_name(), static_cast<int>(where.line()))
          << verdict(report).message();
    }
    throw;
  }
}

}  // namespace detail

/// Matches a report whose first finding has this kind, given as a value or a matcher.
inline auto FirstKind(const ::testing::Matcher<Kind>& kind) {
  return detail::first_finding("kind", &Finding::kind, kind);
}
/// Matches a report whose first finding has an op name that `op` matches.
inline auto FirstOp(const ::testing::Matcher<const std::string&>& op) {
  return detail::first_finding("op", &Finding::op, op);
}
/// Matches a report whose first finding matches a rule: "pow" is `aten::pow` and `aten::pow_`.
template <class Text>
  requires std::is_convertible_v<const Text&, std::string>
auto FirstOp(const Text& rule) {
  return ::testing::Property("first", &Report::first,
                             ::testing::Optional(detail::MatchesRule{std::string(rule)}));
}
/// Matches a report whose first finding has this scope, given as text or a matcher.
inline auto FirstScope(const ::testing::Matcher<const std::string&>& scope) {
  return detail::first_finding("scope", &Finding::scope, scope);
}

}  // namespace halfwatch

// The statement expression takes a statement or an expression, and yields the latter's value.
#define HALFWATCH_CHECK_(on_failure, options, ...)                                                 \
  GTEST_ASSERT_(::halfwatch::detail::no_overflow(#__VA_ARGS__, ::halfwatch::Options options,       \
                                                 [&] { return __extension__({ __VA_ARGS__; }); }), \
                on_failure)

/// Fails the test, printing the report, unless a watch around the expression or statement is ok.
#define EXPECT_NO_OVERFLOW(...) HALFWATCH_CHECK_(GTEST_NONFATAL_FAILURE_, (), __VA_ARGS__)
/// As EXPECT_NO_OVERFLOW, and returns from the test if it fails.
#define ASSERT_NO_OVERFLOW(...) HALFWATCH_CHECK_(GTEST_FATAL_FAILURE_, (), __VA_ARGS__)

/// As EXPECT_NO_OVERFLOW, with Options: a variable, or braces. As in any macro, a comma needs
/// parentheses around it: `(halfwatch::Options{.model = model, .strict = true})`.
#define EXPECT_NO_OVERFLOW_WITH(options, ...) \
  HALFWATCH_CHECK_(GTEST_NONFATAL_FAILURE_, (options), __VA_ARGS__)
/// As EXPECT_NO_OVERFLOW_WITH, and returns from the test if it fails.
#define ASSERT_NO_OVERFLOW_WITH(options, ...) \
  HALFWATCH_CHECK_(GTEST_FATAL_FAILURE_, (options), __VA_ARGS__)
