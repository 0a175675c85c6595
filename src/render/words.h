#pragma once

// Phrases that the renderers share.

#include <halfwatch/report.h>

#include <string>
#include <string_view>

#include "core/name.h"

namespace halfwatch::detail {

/// "5416", "0.125", "2.93e7"
std::string number(double value);

/// "3 NaN, 256 +Inf", or empty.
std::string specials(const Stats& stats);

/// "holds 3 NaN of 64" or "collapsed to zero, 64 of 64", to follow "the output".
std::string damage(const Stats& stats);

/// "f16[1,256,512]"
std::string type_of(const TensorSummary& tensor);

/// "-136 .. 5416, 3 NaN"
std::string range_of(const TensorSummary& tensor);

/// Escapes what a terminal would act on or reorder, and bytes that are not UTF-8.
std::string printable(std::string_view text);

}  // namespace halfwatch::detail
