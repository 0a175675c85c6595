#include "encoder.h"
#include "support/support.h"

namespace halfwatch {
namespace {

double distance(const at::Tensor& got, const at::Tensor& want) {
  return ((got.to(at::kDouble) - want).norm() / want.norm()).item<double>();
}

ON_EVERY_SCANNER(Remedy);

TEST_P(Remedy, ForecastNamesWhatTheNarrowRunFailsIn) {
  const at::Tensor ids = example::make_ids(16).to(device());
  const example::Encoder half = example::make_encoder({}, at::kHalf, device());
  const Finding failure =
      run([&] { return half.forward(ids); }, {.model = half.modules}).report.findings().at(0);
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const example::Encoder model = example::make_encoder({}, dtype, device());
    const auto forward = [&] { return model.forward(ids); };
    const Report report = forecast(forward, at::kHalf, {.model = model.modules});
    EXPECT_THAT(report, AllOf(Found(Kind::overflow, failure.op), FirstScope(failure.scope)));
    EXPECT_LT(report.sites().at(0).headroom, 0);
    EXPECT_TRUE(std::ranges::is_sorted(report.sites(), {}, &Site::headroom));
    EXPECT_THAT(forecast(forward, at::kBFloat16), IsOk());
    const example::Encoder safe = example::make_encoder({.norm_in_fp32 = true}, dtype, device());
    EXPECT_THAT(forecast([&] { return safe.forward(ids); }, at::kHalf, {.model = safe.modules}),
                IsOk());
    // Only a bf16 run shows that the norm's cast is to fp32.
    const Report alone = forecast([&] { return safe.forward(ids); });
    EXPECT_FALSE(alone.first());
    EXPECT_EQ(alone.ok(), dtype == at::kBFloat16);
    EXPECT_THAT(forecast([&] { return safe.forward(ids); }, at::kHalf, {}, Casts::narrowed),
                Found(Kind::overflow, failure.op));
  }
}

TEST_P(Remedy, ForecastWithAModelReallyRunsItAndPutsItBack) {
  const example::Encoder model =
      example::make_encoder({.norm_in_fp32 = true}, at::kFloat, device());
  const at::Tensor ids = example::make_ids(16).to(device());
  const at::Tensor before = model.forward(ids);
  const at::Tensor input = at::ones_like(before);
  int found = 0;
  const Options options{.model = model.modules, .callback = [&](const Finding&) { ++found; }};
  const auto plus = [&](const at::TensorOptions& like) {
    return (model.forward(ids) + at::ones(before.sizes(), like)).matmul(input.mT());
  };
  EXPECT_THAT(forecast([&] { return plus(input.options()); }, at::kHalf, options), IsOk());
  EXPECT_THAT(forecast([&] { return plus(device()); }, at::kHalf, options),
              Found(Kind::dtype_mismatch, "aten::matmul"));
  EXPECT_EQ(found, 1);
  EXPECT_TRUE(model.forward(ids).equal(before));
  EXPECT_EQ(input.scalar_type(), at::kFloat);
}

TEST_P(Remedy, ForecastCallsAStatefulFunctionOnce) {
  const example::Encoder model = example::make_encoder({}, at::kFloat, device());
  const at::Tensor total = full(0, {2}, at::kFloat);
  std::vector<at::Tensor> cache;
  forecast([&] { return total.add_(1) * 2; }, at::kHalf, {.model = model.modules});
  forecast([&] { cache.push_back(total + 1); }, at::kHalf, {.model = model.modules});
  EXPECT_EQ(stats(total).max, 1);
  EXPECT_EQ(cache.size(), 1);
  std::array<float, 2> request{1, 2};
  const auto serve = [&] { return at::from_blob(request.data(), {2}).to(device()).dot(total); };
  EXPECT_THAT(forecast(serve, at::kHalf, {.model = model.modules}), IsOk());
}

TEST_P(Remedy, ForecastForeseesAnOpThatWouldThrow) {
  const at::Tensor x = values({-60, 0.5, 45}, at::kFloat);
  EXPECT_THAT(forecast([&] { return x.masked_fill(x > 1, -1e9).softmax(-1); }),
              Found(Kind::scalar_overflow, "aten::masked_fill"));
}

TEST_P(Remedy, ForecastIsQuietOnMasksAndSaturation) {
  const at::Tensor x = values({-60, 0.5, 45}, at::kFloat);
  const at::Tensor stored = values({0, 0, -3e38}, at::kFloat);
  for (const at::ScalarType target : {at::kHalf, at::kFloat8_e5m2}) {
    const Report report = forecast(
        [&] {
          return std::tuple((x + stored).softmax(-1), x.masked_fill(x > 1, -1e4).softmax(-1),
                            x.masked_fill(x > 1, -kInf).softmax(-1));
        },
        target);
    EXPECT_THAT(report, IsOk());
    EXPECT_GT(report.sites().at(0).headroom, 9);
  }
  EXPECT_THAT(forecast([&] { return x.pow(3).mul(0.04).tanh(); }), IsOk());
}

TEST_P(Remedy, ForecastFindsWeightsEpsilonsAndFp8Limits) {
  const at::Tensor x = values({0, 30}, at::kFloat);
  const at::Tensor variance = values({1, 250000}, at::kFloat);
  EXPECT_THAT(forecast([&] { return x / variance; }).findings(),
              ElementsAre(Field(&Finding::reason, HasSubstr("would not survive"))));
  EXPECT_THAT(forecast([&] { return x / (x + 1e-12); }), Found(Kind::underflow, "aten::add"));
  EXPECT_THAT(forecast([&] { return x * x; }, at::kFloat8_e4m3fn),
              Found(Kind::overflow, "aten::mul"));
  EXPECT_THAT(forecast([&] { return x.clone().mul_(3000).mul_(0.5); }),
              Found(Kind::overflow, "aten::mul_"));
  EXPECT_THAT([&] { forecast([] {}, at::kLong); }, Refused("target"));
}

TEST_P(Remedy, ForecastAccumulatesOverInputs) {
  const auto of = [&](double value) {
    const at::Tensor x = full(value, {2}, at::kFloat);
    return forecast([&] { return x * x; });
  };
  const Report both = merge({of(8), of(200)});
  EXPECT_THAT(both, IsOk());
  EXPECT_EQ(both.sites().at(0).calls, 2);
  EXPECT_NEAR(both.sites()[0].headroom, std::log2(65504.0 / 40000), 1e-6);
  EXPECT_THAT(both.notes(), ElementsAre(Field(&Finding::kind, Kind::near_miss)));
}

TEST_P(Remedy, CompareBlamesTheRoundingNotTheAmplifier) {
  const at::Tensor positions = at::arange(2048, 2056).to(device());
  const auto rotate = [&] { return (positions.to(at::kBFloat16) * 0.7).cos(); };
  EXPECT_THAT(run(rotate).report, IsOk());
  EXPECT_THAT(compare(rotate), Found(Kind::precision_loss, "aten::to"));
  EXPECT_THAT(compare([&] { rotate(); }), Found(Kind::precision_loss, "aten::to"));
  const at::Tensor x = values({0.3, 0.7, 1.1}, at::kBFloat16);
  EXPECT_THAT(compare([&] { return (x * x).add_(4096).sub_(4096); }),
              Found(Kind::precision_loss, "aten::add_"));
  const example::Encoder model = example::make_encoder({}, at::kBFloat16, device());
  const at::Tensor ids = example::make_ids(16).to(device());
  EXPECT_THAT(compare([&] { return model.forward(ids); }), IsOk());
}

TEST_P(Remedy, APlanRepairsATorchNnModelAndNeedsEveryEntry) {
  const example::Encoder model = example::make_encoder({.layers = 3}, at::kHalf, device());
  const at::Tensor ids = example::make_ids(16).to(device());
  const at::Tensor truth = example::make_encoder({.layers = 3}, at::kFloat, device()).forward(ids);
  int lines = 0;
  const auto forward = [&] { return model.forward(ids); };
  const Plan plan =
      Plan::from_json(find_plan(forward, {.watch = {.model = model.modules},
                                          .progress = [&](std::string_view) { ++lines; }})
                          .to_json());
  ASSERT_TRUE(plan.verified) << plan;
  EXPECT_EQ(lines, plan.passes);
  EXPECT_THAT(plan.entries,
              AllOf(Not(IsEmpty()), ::testing::Each(Field(&Plan::Entry::scope,
                                                          ::testing::EndsWith("layer_norm")))));
  {
    Apply guard = apply(plan, model.modules);
    const at::Tensor output = forward();
    EXPECT_EQ(output.scalar_type(), at::kHalf);
    EXPECT_LT(distance(output, truth), 0.01);
    EXPECT_THAT(run(forward).report, IsOk());
    EXPECT_THAT(guard.unmatched(), IsEmpty());
  }
  for (const Plan::Entry& entry : plan.entries) {
    Plan smaller = plan;
    std::erase(smaller.entries, entry);
    Apply guard(smaller, model.modules);
    EXPECT_THAT(run(forward).report, Not(IsOk())) << entry.scope << ' ' << entry.op;
    guard.unmatched();
  }
}

TEST_P(Remedy, APlanFollowsInPlaceOpsAndViews) {
  const at::Tensor x = full(300);
  const auto shrink = [&] {
    const at::Tensor buffer = x.new_zeros({2, 4, 8});
    buffer[1].add_(x).mul_(x);
    return buffer.transpose(0, 2).select(2, 1) / 1000;
  };
  const Plan plan = find_plan(shrink);
  EXPECT_THAT(plan.entries,
              ElementsAre(Plan::Entry{"", "aten::mul_"}, Plan::Entry{"", "aten::div"}));
  const Apply guard(plan);
  EXPECT_EQ(stats(shrink()).min, 90);
}

TEST_P(Remedy, FindPlanSaysWhenNothingHelps) {
  const at::Tensor big = full(300);
  EXPECT_THAT(find_plan([&] { return big * big; }).reason,
              HasSubstr("does not fit even with every op in fp32"));
  const at::Tensor bad = full(std::nan(""));
  const Plan plan = find_plan([&] { return big * bad; });
  EXPECT_FALSE(plan.verified);
  EXPECT_THAT(plan.reason, HasSubstr("bad_input"));
  EXPECT_THAT(find_plan([&] { return at::rand_like(big); }).reason,
              HasSubstr("does not repeat itself"));
  EXPECT_THAT([&] { find_plan([&] { big.neg(); }); }, Refused("returns no tensor"));
}

TEST(Plans, EntriesThatMatchNothingAreReported) {
  Apply guard(Plan{.entries = {{"", "mul"}, {"decoder", "mul"}}});
  static_cast<void>(filled(1) * 2);
  EXPECT_THAT(guard.unmatched(), ElementsAre(Plan::Entry{"decoder", "mul"}));
  EXPECT_THAT([] { const Apply typo(Plan{.entries = {{"", "mull"}}}); }, Refused("plan entry 1"));
  EXPECT_THAT(
      [] {
        Plan::from_json(
            R"({"format":"halfwatch.plan","version":1,"entries":[{"module":"a","op":"pow"}]})");
      },
      Refused("entry 1: 'module'"));
}

TEST(Plans, Version1StillOpens) {
  const Plan plan = Plan::load(HALFWATCH_FIXTURES "/v1.plan.json");
  EXPECT_TRUE(plan.verified);
  EXPECT_EQ(plan.passes, 5);
  EXPECT_THAT(plan.entries,
              ElementsAre(Plan::Entry{"encoder.norm", "aten::pow"},
                          Plan::Entry{"encoder.norm", "aten::mean", "encoder.embed"}));
}

TEST(Diff, NamesTheFirstOpToPartWaysAndPassesOverCasts) {
  const auto report = [](double value, at::ScalarType dtype, bool casts) {
    const at::Tensor x = filled(value, {4, 8}, dtype);
    return run([&] { return rms_norm(casts ? (x + 1).to(at::kFloat) : x + 1); }).report;
  };
  EXPECT_FALSE(diff(report(3, at::kFloat, false), report(3, at::kHalf, true)));
  const auto difference = diff(report(300, at::kHalf, true), report(300, at::kHalf, false));
  ASSERT_TRUE(difference);
  EXPECT_THAT(::testing::PrintToString(difference.value()),
              AllOf(HasSubstr("aten::pow (op 3)"), HasSubstr("only one has Inf")));
  EXPECT_EQ(diff(report(3, at::kHalf, false), report(4, at::kHalf, false)).value().a.value().op,
            "aten::add");
  EXPECT_THAT([&] { diff(Report(), Report()); }, Refused("no ops"));
}

TEST(Repeat, NamesTheFirstOpThatVaries) {
  const at::Tensor x = filled(2);
  int calls = 0;
  EXPECT_FALSE(repeat([&] { return rms_norm(x); }, 5));
  const auto difference = repeat([&] { return (x + x).mul(++calls == 4 ? 1.001 : 1).exp(); }, 6);
  EXPECT_EQ(difference.value().a.value().op, "aten::mul");
  EXPECT_THAT(difference.value().reason, HasSubstr("runs 1 and 4 of 6"));
  EXPECT_THAT([&] { repeat([] {}, 1); }, Refused("at least 2"));
}

}  // namespace
}  // namespace halfwatch
