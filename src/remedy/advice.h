#pragma once

#include <halfwatch/remedy.h>

#include <set>
#include <string>
#include <vector>

namespace halfwatch::detail {

/// An op that is kept in fp32, or with no `op` a whole module. `why` is empty if it is there only
/// for its neighbours' sake.
struct Kept {
  std::string module;
  std::string op;
  std::string source;
  std::string why;
  bool precaution = false;  // against an outlier that only another layer was seen to make
};

/// "block.*.norm" for "block.7.norm"
std::string without_numbers(std::string_view module);

/// Gathers the ops of like modules. `kept` is in the order of the run, and `modules` has all.
std::vector<Plan::Advice> advise(const std::vector<Kept>& kept,
                                 const std::set<std::string>& modules);

}  // namespace halfwatch::detail
