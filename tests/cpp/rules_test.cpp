// Single rules, with no tensor and no dispatcher.

#include <gmock/gmock.h>

#include "shadow/patches.h"
#include "trace/budget.h"
#include "verdict/elements.h"
#include "verdict/marked.h"

namespace halfwatch::detail {
namespace {

using ::testing::ElementsAre;
using Action = Ruling::Action;
using Form = Marked::Form;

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
  masked.mask_overflows = true;
  EXPECT_EQ(fate({-kInf, -65530, -65530}, masked), Fate::sound);
  EXPECT_EQ(fate({-kInf, -kInf, -9e4}, masked), Fate::inherited);
}

TEST(Elements, OnlyAValueBelowTheFormatIsFlushed) {
  EXPECT_EQ(fate({0, 1e-9, 1e-9}), Fate::flushed);
  EXPECT_EQ(fate({0, 0, 0}), Fate::sound);
  EXPECT_EQ(fate({0, 1e-4, 1e-4}), Fate::sound);
  Setting cancels = fp16();
  cancels.noise = 1e-12;
  EXPECT_EQ(fate({0, 1e-17, 1e-17}, cancels), Fate::sound);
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

Action action(Form form, uint64_t traits, const Stats& operand, const Stats& output,
              double scale = 1, Kind kind = Kind::overflow) {
  return rule_on(form, kind, scale, /*from_data=*/false,
                 {traits, 0, operand, &output, false, 65504})
      .action;
}

TEST(Marks, WithNoTrueValueOnlyDiscardingAcquits) {
  const Stats inf{.numel = 4, .pos_inf = 1};
  const Stats finite{.numel = 4, .max = 1};
  EXPECT_EQ(action(Form::unknown, kLimits, inf, finite), Action::unsettle);
  EXPECT_EQ(action(Form::unknown, kReplaces, inf, finite), Action::acquit);
  EXPECT_EQ(action(Form::unknown, kReplaces, inf, inf), Action::pass_on);
  EXPECT_EQ(action(Form::unknown, kPole, inf, {.numel = 4, .zeros = 4}), Action::convict);
  EXPECT_EQ(action(Form::unknown, kGuards, inf, {.numel = 4, .max = 65504}), Action::convict);
}

TEST(Marks, AMaskMustStillActAsOne) {
  const Stats masked{.numel = 4, .neg_inf = 1};
  const Stats finite{.numel = 4, .max = 1};
  EXPECT_EQ(action(Form::mask, kSoftmax, masked, finite, 0.125), Action::acquit);
  EXPECT_EQ(action(Form::mask, kSoftmax, masked, finite, 1e-4), Action::convict);
  EXPECT_EQ(action(Form::mask, kDivides, masked, finite), Action::convict);
}

TEST(Marks, OnlyANanThatStandsForNoNumberIsMissing) {
  const Stats nan{.numel = 4, .nan = 1};
  const Stats finite{.numel = 4, .max = 1};
  EXPECT_EQ(action(Form::pole, kCleansNan, nan, finite, 1, Kind::nan), Action::acquit);
  EXPECT_EQ(action(Form::unknown, kCleansNan, nan, finite), Action::convict);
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
