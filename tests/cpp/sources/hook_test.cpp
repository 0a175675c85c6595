#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "encoder.h"
#include "sources/hook.h"
#include "support/support.h"

namespace halfwatch {
namespace {

int custom_calls = 0;

at::Tensor custom_norm(const at::Tensor& x) { return ++custom_calls, rms_norm(x); }
at::Tensor custom_square(const at::Tensor& x) { return ++custom_calls, x * x; }

TORCH_LIBRARY(halfwatch_test, library) {
  library.def("norm", custom_norm);
  library.def("square", custom_square);
}

at::Tensor call(const char* name, const at::Tensor& x) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<at::Tensor(const at::Tensor&)>()
      .call(x);
}

std::vector<std::string> names(const Report& report) {
  std::vector<std::string> ops;
  for (const OpRecord& op : report.ops()) ops.push_back(op.op);
  return ops;
}

ON_EVERY_SCANNER(Hook);

TEST_P(Hook, ChangesNoBitOfAModelsOutput) {
  const at::Tensor ids = example::make_ids(16).to(device());
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat}) {
    const example::Encoder model = example::make_encoder({}, dtype, device());
    const c10::InferenceMode inference;
    const auto [output, report] = run([&] { return model.forward(ids); });
    EXPECT_TRUE(same_bits(output, model.forward(ids)));
    EXPECT_EQ(report.ok(), dtype != at::kHalf) << report;
  }
}

TEST_P(Hook, ReplayLeavesTheRandomStateAlone) {
  const at::Tensor big = full(60000);
  const auto draw = [&] {
    at::manual_seed(3);
    const at::Tensor dropped = at::dropout(big, 0.5, /*train=*/true);
    return std::pair(dropped, at::rand_like(big));
  };
  const auto [output, report] = run(draw);
  EXPECT_THAT(report, Found(Kind::overflow, "aten::dropout"));
  EXPECT_TRUE(same_bits(output.second, draw().second));
}

TEST_P(Hook, ScansInPlaceOutTupleAndListOutputs) {
  at::Tensor x = values({3, 1, 2});
  at::Tensor out = values({0, 0, 0});
  const at::Tensor other = values({5});
  const Report report = run([&] {
                          x.mul_(2);
                          at::neg_out(out, x);
                          static_cast<void>(at::aminmax(x));
                          static_cast<void>(at::_foreach_add({x, other}, 1));
                          at::_foreach_mul_({x, other}, 3);
                        }).report;
  std::vector<std::vector<double>> maxima;
  for (const OpRecord& op : report.ops()) {
    maxima.emplace_back();
    for (const TensorSummary& output : op.outputs)
      maxima.back().push_back(output.stats.value().max);
  }
  EXPECT_EQ(maxima, (std::vector<std::vector<double>>{{6}, {-2}, {2, 6}, {7, 6}, {18, 15}}));
}

TEST_P(Hook, SeesOpsAsCalledUnderAutocast) {
  const at::Tensor x = full(100, {8, 8}, at::kFloat);
  const at::DeviceType type = device().type();
  const at::ScalarType before = at::autocast::get_autocast_dtype(type);
  at::autocast::set_autocast_dtype(type, at::kHalf);
  at::autocast::set_autocast_enabled(type, true);
  const Report report = run([&] { return at::linear(x, x); }).report;
  at::autocast::set_autocast_enabled(type, false);
  at::autocast::set_autocast_dtype(type, before);
  EXPECT_THAT(names(report), ElementsAre("aten::linear"));
  EXPECT_THAT(report, Found(Kind::overflow, "aten::linear"));
}

TEST_P(Hook, CustomOpsAreScannedButNeverRunTwice) {
  const at::Tensor big = full(300);
  custom_calls = 0;
  EXPECT_THAT(run([&] { return call("halfwatch_test::square", big); }).report,
              Found(Kind::overflow, "halfwatch_test::square"));
  EXPECT_EQ(custom_calls, 1);
  const Report inside =
      run([&] { return call("halfwatch_test::norm", big); }, {.nested = true}).report;
  EXPECT_THAT(inside, Found(Kind::overflow, "aten::pow"));
  EXPECT_THAT(
      run([&] { return call("halfwatch_test::square", big); }, {.nested = true}).report.findings(),
      ElementsAre(Field(&Finding::op, "aten::mul")));
}

TEST_P(Hook, AnExceptionPassesUnchangedAndTheWatchUnwinds) {
  const at::Tensor x = full(1);
  const auto message = [&](bool watched) {
    try {
      std::optional<Watch> watch;
      if (watched) watch.emplace();
      const Scope scope("failing");
      static_cast<void>(x.index_select(7, x.to(at::kLong)[0]));
    } catch (const c10::IndexError& error) {
      return error.msg();
    }
    return std::string();
  };
  EXPECT_THAT(message(true), AllOf(message(false), Not(IsEmpty())));
  EXPECT_FALSE(detail::hook_enabled());
  EXPECT_EQ(run([&] { return x + x; }).report.ops().at(0).scope, "");
}

TEST(Coverage, ARunWithNothingObservedIsNotOk) {
  const at::Tensor x = filled(1);
  EXPECT_THAT(run([] {}).report, Not(IsOk()));
  EXPECT_THAT(run([&] { return x.t(); }).report, Not(IsOk()));
  EXPECT_THAT(run([] { return at::arange(4) + 1; }).report, Not(IsOk()));
  EXPECT_THAT(Report(), Not(IsOk()));
}

TEST(Coverage, UnreadableOutputsAreCounted) {
  const at::Tensor x = filled(1, {4}, at::kFloat);
  const auto quantized = [&] { return at::quantize_per_tensor(x, 0.1, 0, at::kQInt8); };
  const auto mixed = [&] { return quantized(), quantized(), x + x; };
  const Report report = run(mixed).report;
  EXPECT_THAT(report, Not(IsOk()));
  EXPECT_THAT(report.unobserved(),
              ElementsAre(AllOf(Field(&Unobserved::reason, HasSubstr("quantized")),
                                Field(&Unobserved::count, 2))));
  EXPECT_THAT(run(mixed, {.allow_unobserved = true}).report, IsOk());
}

TEST(Coverage, SparseAndComplexOverflowsAreFound) {
  const at::Tensor sparse = filled(300).to_sparse();
  EXPECT_THAT(run([&] { return sparse * 300; }).report, Found(Kind::overflow, "aten::mul"));
  const at::Tensor complex = at::full({2}, 1e30, at::kComplexFloat);
  EXPECT_THAT(run([&] { return complex * 1e30; }).report, Found(Kind::overflow, "aten::mul"));
}

TEST(Coverage, AGuardThatSwitchesTheHookOffIsNoticed) {
  const at::Tensor x = filled(300);
  std::optional<c10::InferenceMode> inference(std::in_place);
  Watch watch;
  static_cast<void>(x + x);
  inference.reset();
  static_cast<void>(x * x);
  EXPECT_THAT(watch.finish().unobserved(), SizeIs(1));
}

TEST(Watch, KeepsNoTensorAlive) {
  Watch watch;
  at::Tensor x = filled(300).pow(2);
  const auto weak = x.storage().getWeakStorageImpl();
  x = at::Tensor();
  EXPECT_TRUE(weak.expired());
}

TEST(Watch, KeepsOperandsForLaterReplaysOnlyWithinTheBudget) {
  const at::Tensor x = at::cat({filled(1, {500}), filled(1e-4, {500})});
  const Watch watch({.replay_bytes = 10000});
  std::vector<at::Tensor> flushed;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> operands;
  for (int i = 0; i < 20; ++i) {
    const at::Tensor operand = x.neg();
    operands.push_back(operand.storage().getWeakStorageImpl());
    flushed.push_back(operand * 1e-4);
  }
  EXPECT_THAT(std::ranges::count_if(operands, [](const auto& weak) { return !weak.expired(); }),
              AllOf(::testing::Gt(0), ::testing::Le(5)));
}

TEST(Watch, RefusesUseAfterFinishingButRepeatsItsReport) {
  Watch watch;
  const at::Tensor x = filled(1);
  const Report report = watch.finish();
  static_cast<void>(x + x);
  EXPECT_EQ(watch.finish().to_json(), report.to_json());
  EXPECT_THAT([&] { watch.record("late", x); }, Refused("finished"));
  EXPECT_THAT([&] { const Attach attach(watch); }, Refused("finished"));
}

}  // namespace
}  // namespace halfwatch
