// Single rules, with no tensor and no dispatcher.

#include <gmock/gmock.h>

#include "shadow/patches.h"
#include "trace/budget.h"
#include "verdict/elements.h"
#include "verdict/stats_taint.h"

namespace halfwatch::detail {
namespace {

using ::testing::ElementsAre;
using Form = StatsTaint::Form;

constexpr double kInf = HUGE_VAL;

Setting fp16() { return {.format = &limits(Format::fp16), .peak = 1, .flushes = true}; }

Fate fate(const Element& element, const Setting& setting = fp16(), double row = 1) {
  return classify(element, setting, [&] { return row; });
}

Harm harm(const Element& element, double row, const Setting& setting = fp16()) {
  return weigh(element, fate(element, setting, row), setting, [&] { return row; });
}

TEST(Elements, AnInfIsTheOpsOwnAnOperandsOrNobodys) {
  EXPECT_EQ(fate({kInf, 9e4, 9e4}), Fate::overflowed);
  EXPECT_EQ(fate({kInf, kInf, 9e4}), Fate::inherited);
  EXPECT_EQ(fate({kInf, 9e4, 3}), Fate::inherited);
  EXPECT_EQ(fate({-kInf, -kInf, -kInf}), Fate::singular);
  Setting masked = fp16();
  masked.masks_below = -100;
  EXPECT_EQ(fate({-kInf, -65530, -65530}, masked), Fate::sound);
  EXPECT_EQ(fate({-kInf, -kInf, -9e4}, masked), Fate::inherited);
  masked.masks_below = -8e4;  // a score may be that low
  EXPECT_EQ(fate({-kInf, -7e4, -7e4}, masked), Fate::overflowed);
}

TEST(Elements, OnlyAValueBelowTheFormatIsFlushed) {
  EXPECT_EQ(fate({0, 1e-9, 1e-9}), Fate::flushed);
  EXPECT_EQ(fate({0, 0, 0}), Fate::sound);
  EXPECT_EQ(fate({0, 1e-4, 1e-4}), Fate::sound);
  Setting cancels = fp16();
  cancels.noise = 1e-12;
  EXPECT_EQ(fate({0, 1e-17, 1e-17}, cancels), Fate::sound);
}

TEST(Elements, ASubnormalIsFlushedIfRoundingHasMovedIt) {
  Setting coarse = fp16();
  coarse.coarse = 1e-6;
  EXPECT_EQ(fate({6e-8, 8e-8, 8e-8}, coarse), Fate::flushed);
  EXPECT_EQ(fate({6e-8, 6e-8, 6e-8}, coarse), Fate::sound);
}

TEST(Elements, AnOpsOwnRoundingIsNotHeldAgainstItsOperands) {
  EXPECT_EQ(fate({2, 1, 1}), Fate::sound);
  EXPECT_EQ(fate({1, 1, 1.001}), Fate::sound);
  EXPECT_EQ(fate({1, 1, 1.02}), Fate::inherited);
  EXPECT_EQ(fate({3, 0, 3}, {}), Fate::sound);  // an index
  EXPECT_EQ(fate({0, 0, 3}, {}), Fate::inherited);
}

TEST(Elements, AWeightedSumDrownsSmallErrorsButNotZeros) {
  Setting mixes = fp16();
  mixes.mixes = true;
  EXPECT_EQ(fate({1e-4, 1e-4, 2e-4}, mixes), Fate::sound);
  EXPECT_EQ(fate({1e-4, 1e-4, 2e-4}, mixes, /*row=*/1e-4), Fate::inherited);
  EXPECT_EQ(fate({0, 0, 2e-4}, mixes), Fate::inherited);
}

TEST(Elements, WrongMeansFivePercentOfTheRow) {
  EXPECT_EQ(harm({1, 1, 1.2}, 1), Harm::now);
  EXPECT_EQ(harm({1, 1, 1.2}, 10), Harm::none);
  EXPECT_EQ(harm({0, 0, 1e-5}, 0), Harm::none);
  Setting all_zero = fp16();
  all_zero.peak = 0;
  EXPECT_EQ(harm({0, 0, 1e-30}, 0, all_zero), Harm::as_result);
}

/// Whether the rule's outcome is a `T`.
template <class T>
bool says(Form form, unsigned handling, const Stats& operand, const Stats& output, double scale = 1,
          Kind kind = Kind::overflow) {
  return std::holds_alternative<T>(
      rule_on({{}, form, false, scale}, {{handling}, operand, &output, false, 65504, kind, false},
              nullptr));
}

TEST(StatsTaints, WithNoTrueValueOnlyDiscardingClears) {
  const Stats inf{.numel = 4, .pos_inf = 1};
  const Stats finite{.numel = 4, .max = 1};
  EXPECT_TRUE(says<Unknown>(Form::unknown, Handling::absorbs, inf, finite));
  EXPECT_TRUE(says<Clear>(Form::unknown, Handling::copies, inf, finite));
  EXPECT_TRUE(says<Carry>(Form::unknown, Handling::copies, inf, inf));
  EXPECT_TRUE(says<Fault>(Form::unknown, Handling::pole, inf, {.numel = 4, .zeros = 4}));
  EXPECT_TRUE(says<Fault>(Form::unknown, Handling::clamps, inf, {.numel = 4, .max = 65504}));
}

TEST(StatsTaints, AMaskMustStillActAsOne) {
  const Stats masked{.numel = 4, .neg_inf = 1};
  const Stats finite{.numel = 4, .max = 1};
  EXPECT_TRUE(says<Clear>(Form::mask, Handling::absorbs, masked, finite, 0.125));
  EXPECT_TRUE(says<Fault>(Form::mask, Handling::absorbs, masked, finite, 1e-4));
  EXPECT_TRUE(says<Fault>(Form::mask, Handling::pole, masked, finite));
}

TEST(StatsTaints, OnlyANanThatStandsForNoNumberIsMissing) {
  const Stats nan{.numel = 4, .nan = 1};
  const Stats finite{.numel = 4, .max = 1};
  EXPECT_TRUE(says<Clear>(Form::pole, Handling::cleans_nan, nan, finite, 1, Kind::nan));
  EXPECT_TRUE(says<Fault>(Form::unknown, Handling::cleans_nan, nan, finite));
}

TEST(Proofs, AreMadeOnlyFromEvidence) {
  static_assert(!std::is_default_constructible_v<Proof> &&
                !std::is_constructible_v<Proof, Evidence>);
  EXPECT_TRUE(Proof::by_bound(1, 2));
  EXPECT_FALSE(Proof::by_bound(3, 2));
  EXPECT_FALSE(Proof::by_bound(std::nan(""), 2));
  EXPECT_FALSE(Proof::by_replay(Harm::as_result));
  EXPECT_FALSE(Proof::by_absence(1));
}

TEST(Origins, OneThatIsLeftWithNoProofIsUnsettled) {
  struct Taken final : Verdicts {
    void add(const OriginPtr& origin) override { states.push_back(origin->state); }
    std::shared_ptr<const Snapshot> snapshot(const Step& /*step*/) override { return nullptr; }
    std::vector<Origin::State> states;
  };
  const auto state_after = [](const std::vector<decltype(Outcome::is)>& outcomes) {
    Taken taken;
    const Namer namer;
    OriginTable table(taken, namer);
    const Provenance provenance(std::make_shared<Origin>());
    for (const auto& outcome : outcomes) table.commit({{provenance, outcome}});
    table.sweep(/*all=*/true);
    return taken.states;
  };
  const Clear clear = cleared(Proof::by_absence(0).value(), Effect::discarded, nullptr);
  EXPECT_THAT(state_after({Carry{}, clear}), ElementsAre(Origin::State::open));
  EXPECT_THAT(state_after({clear, Carry{}}), ElementsAre(Origin::State::unsettled));
  EXPECT_THAT(state_after({Pending{}, clear}), ElementsAre(Origin::State::pending));
  EXPECT_THAT(state_after({clear, Pending{}}), ElementsAre(Origin::State::reported));
}

TEST(Patches, AreTrustedOnlyWhileTheElementIsUnchanged) {
  Patches patches;
  Patches::Writer writer(patches);
  for (const int64_t offset : {5000, 7, 3}) writer.set(offset, kInf, 9e4 + offset);
  const std::vector<int64_t> offsets = {5000, 3, 4, 7};
  std::vector<double> values = {kInf, kInf, kInf, 2};
  EXPECT_TRUE(patches.correct(offsets, values));
  EXPECT_THAT(values, ElementsAre(95000, 90003, kInf, 2));

  patches.erase(3, 2, 2);
  std::vector<int64_t> left;
  patches.for_each(1, 1, 6000, [&](int64_t i, uint16_t /*source*/) { left.push_back(1 + i); });
  EXPECT_THAT(left, ElementsAre(7, 5000));
}

TEST(Budget, CountsSharedMemoryOnceAndOnlyWhileItIsHeld) {
  Budget budget(100);
  const int memory = 0;
  {
    const Budget::Charge first(budget, &memory, 30);
    {
      const Budget::Charge second(budget, &memory, 30);
    }
    EXPECT_EQ(budget.room(), 70);
  }
  EXPECT_EQ(budget.room(), 100);
}

}  // namespace
}  // namespace halfwatch::detail
