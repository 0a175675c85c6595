#pragma once

#include <halfwatch/report.h>

#include <set>
#include <tuple>

#include "core/fork_safe.h"

namespace halfwatch::detail {

/// The kinds, ops and scopes of findings, for doing something once for each. Thread-safe.
class SeenSites {
 public:
  explicit SeenSites(int64_t capacity) : capacity_(capacity) {}

  /// Returns whether it is new, and there is room for it.
  bool add(Kind kind, const std::string& op, const std::string& scope) {
    const std::scoped_lock lock(fork_safe_mutex<SeenSites>());
    return std::ssize(sites_) < capacity_ && sites_.emplace(kind, op, scope).second;
  }
  bool add(const Finding& finding) { return add(finding.kind, finding.op, finding.scope); }

 private:
  int64_t capacity_;
  std::set<std::tuple<Kind, std::string, std::string>> sites_;
};

}  // namespace halfwatch::detail
