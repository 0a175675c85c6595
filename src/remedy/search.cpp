#include "remedy/search.h"

#include <fmt/format.h>
#include <unistd.h>

#include <iostream>

#include "core/name.h"

namespace halfwatch::detail {

void check_tolerance(double tolerance) {
  if (!(tolerance > 0))
    throw Error(fmt::format("option tolerance must be above 0, not {}", tolerance));
}

void print_to_terminal(std::string_view line) {
  if (isatty(STDERR_FILENO) != 0) std::cerr << line << '\n';
}

bool interrupts(const std::exception& error) {
  return std::string_view(error.what()).starts_with("KeyboardInterrupt");
}

std::string cause_in(const Finding& finding) {
  return fmt::format("{} in {}: {}", to_string(finding.kind), without_namespace(finding.op),
                     finding.reason);
}

}  // namespace halfwatch::detail
