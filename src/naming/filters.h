#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::detail {

/// `*` matches any text.
bool glob(std::string_view pattern, std::string_view text);

/// "aten::pow" for "pow" or "aten::pow". Throws Error, naming `where`, for an overload or an ATen
/// op that does not exist.
std::string checked_op_pattern(std::string_view op, std::string_view where);

/// One of the options `include`, `exclude` and `allow`.
class Rules {
 public:
  /// Throws Error for a bad rule. `option` is a literal.
  Rules(std::string_view option, const std::vector<std::string>& rules);

  [[nodiscard]] bool empty() const { return rules_.empty(); }
  [[nodiscard]] bool uses_scopes() const;
  bool match(std::string_view op, std::string_view scope);
  /// Each as in "allow 'pow'".
  [[nodiscard]] std::vector<std::string> unmatched() const;

 private:
  struct Rule {
    std::string text;
    std::string op;
    std::string scope;
    bool hit = false;
  };
  std::string_view option_;
  std::vector<Rule> rules_;
};

}  // namespace halfwatch::detail
