#pragma once

// Suspects that are followed by their true values.

#include "shadow/replayer.h"
#include "verdict/bounds.h"
#include "verdict/detect.h"
#include "verdict/marked.h"

namespace halfwatch::detail {

/// What replays of an op have shown.
struct Survey {
  void add(const Element& element, int64_t offset, Fate fate, Harm harm);

  [[nodiscard]] bool any() const { return own + inherited > 0; }
  /// Whether the op itself, and no operand, is to blame.
  [[nodiscard]] bool blames_op() const;

  int64_t own = 0;
  int64_t inherited = 0;
  bool overflowed = false;
  bool collapsed = false;
  bool inherited_non_finite = false;
  Stats singular;        // only the counts
  double own_error = 0;  // sums
  double inherited_error = 0;
  double own_largest = 0;  // in fp64
  int64_t own_at = 0;      // the offset of that element
  int64_t singular_at = 0;
  double largest = 0;  // of the true values that differ
  Bound bound;
  Harm harm = Harm::none;
  bool only_zeros_harmed = true;
};

/// What the replays of one watch share.
struct Means {
  explicit Means(int64_t bytes) : bytes(bytes), patches(bytes), operands(bytes) {}

  int64_t bytes;
  Budget patches;
  Budget operands;
  bool shortcuts = true;
};

/// The elements of one storage that are not what they would be, had all values been in range. Their
/// true values are patches, which a recipe works out when they are first asked for. Its members
/// throw NoReplay, and need a Quiet around them.
struct Damage : Suspect {
  using Operands = c10::SmallVector<std::shared_ptr<Damage>, 3>;  // null for a sound one

  struct Recipe {
    const Step* step;
    size_t output;
    Signs signs;
    Operands operands;
    Lead own{};  // for the op's own flush, if there may be one
    std::shared_ptr<Step> kept{};
    std::optional<Bound> carried{};  // of what the operands bring
    std::optional<Parts> waiting{};
    c10::SmallVector<std::pair<double, double>, 3> corrections{};  // to each operand, and its size
  };

  Damage(Means& means, at::ScalarType dtype, const Stats& stats)
      : Suspect{{}, stats}, means(means), dtype(dtype), charge(means.patches, this, 0) {}

  /// The parts of the recipe's op that can be damaged.
  Parts suspect_parts(Replayer& replayer) const;
  [[nodiscard]] Replayer replayer() const;
  /// Replays them all. That makes it complete, if the patches fit the budget.
  void survey_all();
  /// The lead of the operand that did the most damage, or of the one that seems worst.
  [[nodiscard]] Lead inherited_lead() const;
  /// In a fused kernel: the op at which the survey's own damage, or its Inf or NaN in any
  /// precision, began. Null if none is known.
  [[nodiscard]] const Place* own_place() const;
  [[nodiscard]] const Place* singular_place() const;
  /// Lets the recipe outlive the op's call.
  void keep_recipe();
  void forget_recipe() { recipe.reset(); }

  /// Puts the true values in place of `values`. Returns whether any differ.
  bool correct(std::span<const int64_t> offsets, std::span<double> values);
  /// Who is to blame for the damage in the view. Empty if there is none there.
  [[nodiscard]] Lead lead_in(const Value& view) const;
  /// For a tensor that goes where it cannot be followed: whether it is as good as its true values.
  /// With `summed`, that must hold for all the errors of a row together.
  bool negligible_in(const at::Tensor& tensor, bool summed);
  /// The same storage after a write to a part of it, which brings `written` or no damage.
  static std::shared_ptr<Damage> overwritten(const std::shared_ptr<Damage>& old, const Value& view,
                                             const std::shared_ptr<Damage>& written,
                                             Use of_the_rest);

  Means& means;
  at::ScalarType dtype;  // in whose elements the offsets count
  Bound bound{HUGE_VAL, false};
  Survey survey;
  Patches patches;
  Budget::Charge charge;
  bool complete = false;  // the patches are all there is
  double stand_in = 0;    // if not 0, the least that its infinities can stand for
  std::optional<Recipe> recipe;
  /// In place of a recipe: writes to parts of the storage, which the patches do not have yet.
  std::vector<std::pair<std::optional<Layout>, std::shared_ptr<Damage>>> writes;
  std::vector<Suspect> sources;  // of the patches that such writes have brought
  int depth = 0;                 // of the recipes that wait for one another

 private:
  [[nodiscard]] Magnitudes where() const;
  template <class Some>
  bool replay(Replayer& replayer, const Some& parts);
  /// The same suspect, with no patches or recipe yet.
  [[nodiscard]] std::shared_ptr<Damage> successor() const;
  void take_in(const Damage& written);
  void apply_writes();
  void pull(std::span<const int64_t> offsets, std::span<const double> values);
};

/// Orders suspects by how likely they are to be the cause: the worst, and then the earliest.
std::pair<int, int64_t> blame_priority(const Lead& lead, const Stats& stats);

}  // namespace halfwatch::detail
