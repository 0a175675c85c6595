#pragma once

// Values that share memory share a dtype, and so do the nodes that write them. Such a unit is what
// repair makes wide or narrow; casts go between units.

#include <map>

#include "repair/observer.h"

namespace halfwatch::detail {

/// The units that are to be wide, each with the reason.
using Reasons = std::map<size_t, std::string>;

class Units {
 public:
  enum class Role : uint8_t {
    none,  // it meets no fp32 tensor, or takes one of any dtype
    leaf,
    view,
    store,
    compute,
    compare,  // makes no fp32 tensor, and so follows its operands
    native,   // makes fp32 from integers, with no way to ask for less
    fixed,    // runs as in the original, since it may not work in another dtype
  };

  /// An fp32 value that a node gets.
  struct Operand {
    size_t position;
    size_t value;
    bool read;  // and not only its shape or dtype
  };

  struct Node {
    Role role = Role::none;
    size_t unit = 0;  // that it computes in
    std::vector<Operand> operands;
    std::vector<size_t> mask_numbers;  // positions
    bool carries_mask = false;         // into its result
    bool reads_weights = false;
  };

  struct Unit {
    std::vector<size_t> writers;  // the nodes that compute or store in it
    std::vector<size_t> readers;  // of other units
    bool fixed = false;
    bool external = false;
    bool weight = false;
    bool mask = false;
    bool seen = false;
    std::optional<size_t> last_write;  // in place

    /// An op shares a unit with the weights that it gets in a list or as an Optional.
    [[nodiscard]] bool only_weight() const { return weight && writers.empty(); }
  };

  Units(const Graph& graph, const Facts& facts);

  [[nodiscard]] size_t unit_of(size_t value) const { return unit_of_[value]; }
  /// Whether it holds fp32. What no input made may do so, for all we know.
  [[nodiscard]] bool is_real(size_t value) const;
  /// Whether nothing writes it in place from that node on.
  [[nodiscard]] bool is_final(size_t unit, size_t node) const {
    return units[unit].last_write.value_or(0) < node;
  }
  /// Whether there is a choice to make for it.
  [[nodiscard]] bool is_free(size_t unit) const;
  /// Which units are wide: those given, and those that follow from them.
  [[nodiscard]] std::vector<bool> complete(const Reasons& chosen) const;
  [[nodiscard]] Conversion conversion(const std::vector<bool>& wide, const Room& room) const;

  const Graph& graph;
  const Facts& facts;
  std::vector<Node> nodes;
  std::vector<Unit> units;  // numbered as one of its values; some are unused

 private:
  [[nodiscard]] Role role_of(size_t index) const;
  void join();
  void find_masks(size_t index);
  void close_gaps(std::vector<bool>& wide) const;
  [[nodiscard]] Conversion::Edit edit(size_t index, const std::vector<bool>& wide,
                                      const Conversion& conversion) const;

  std::vector<size_t> unit_of_;
};

}  // namespace halfwatch::detail
