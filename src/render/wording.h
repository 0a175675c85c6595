#pragma once

// The English of findings and notes.

#include <string>
#include <string_view>

#include "core/diagnosis.h"
#include "core/symptom.h"

namespace halfwatch::detail {

/// In a few words.
std::string verdict_of(const Report& report);

/// The text of a report, as its page shows it (text.cpp).
struct Sections {
  std::string headline;
  std::string facts;  // of the first finding, but its fix; or why there is none
  std::string rest;
};
Sections sections_of(const Report& report);

/// Fills in the reason, consequence, remedy and evidence. The finding must have all the rest.
void put_into_words(Finding& finding, const Diagnosis& diagnosis);

/// Where an operand came from. `writer` and `weight` may be empty.
std::string source_of_operand(std::string_view writer, int64_t index, bool received, bool unwritten,
                              std::string_view weight);

/// For the list of unobserved work. The finding is the one that the suspect would have made.
std::string why_unsettled(const Finding& suspect, Obstacle obstacle, std::string_view at);

/// For that list too. `label` is that of the first such request, and may be empty.
Unobserved bad_result(std::string_view label, uint32_t symptoms, Doubt doubt, int64_t count);

/// The finding's fix (fixes.cpp).
std::string fix_for(const Finding& finding, const Diagnosis& diagnosis);

/// The consequence of a near miss that the option makes a finding.
std::string below_least_headroom(double bits);

}  // namespace halfwatch::detail
