#pragma once

// What the searches of find_plan and repair share.

#include <halfwatch/report.h>

#include <exception>
#include <string>
#include <string_view>

namespace halfwatch::detail {

void check_tolerance(double tolerance);

/// The default for progress lines. It prints nothing unless stderr is a terminal.
void print_to_terminal(std::string_view line);

/// Whether it is a Ctrl-C, which a binding passes through as an exception.
bool interrupts(const std::exception& error);

/// "overflow in pow: true maximum 250000 is ..."
std::string cause_in(const Finding& finding);

}  // namespace halfwatch::detail
