#include <torch/nn/module.h>

#include "encoder.h"
#include "naming/return_addresses.h"
#include "support/support.h"

namespace halfwatch {
namespace {

std::vector<std::string> places(const Report& report) {
  std::vector<std::string> lines;
  for (const OpRecord& op : report.ops()) lines.push_back(op.op.substr(6) + "@" + op.scope);
  return lines;
}

Report watch_encoder(const example::EncoderConfig& config, Options options = {}) {
  const example::Encoder model = example::make_encoder(config, at::kHalf);
  const at::Tensor ids = example::make_ids(8);
  Watch watch(std::move(options));
  watch.name_modules(model.modules);
  model.forward(ids);
  return watch.finish();
}

TEST(Naming, TorchNnOpsAreNamedFromParametersAndTheirNeighbours) {
  const std::vector<std::string> found = places(watch_encoder({.layers = 1}));
  EXPECT_THAT(found,
              ::testing::IsSupersetOf({"embedding@embed", "pow@block.0.attention.layer_norm",
                                       "rsqrt@block.0.attention.layer_norm",
                                       "matmul@block.0.attention.q", "softmax@block.0.attention",
                                       "add@block.0", "mean@block.0.feed_forward.layer_norm",
                                       "relu@block.0.feed_forward", "pow@final_layer_norm"}));
  EXPECT_EQ(std::ranges::count(found, "add@block.0.feed_forward.layer_norm"), 1);
}

TEST(Naming, ANormsCastsBelongToIt) {
  EXPECT_EQ(std::ranges::count(places(watch_encoder({.layers = 1, .norm_in_fp32 = true})),
                               "to@final_layer_norm"),
            2);
}

TEST(Naming, RulesAndCallbacksSeeTheInferredName) {
  const std::string blamed = watch_encoder({}).findings().at(0).scope;
  EXPECT_THAT(blamed, ::testing::EndsWith("layer_norm"));
  std::vector<std::string> heard;
  const Report report = watch_encoder(
      {}, {.callback = [&](const Finding& finding) { heard.push_back(finding.scope); },
           .exclude = {"@" + blamed}});
  EXPECT_THAT(heard, AllOf(Not(Contains(blamed)), Contains("final_layer_norm")));
  EXPECT_EQ(report.counts().excluded, 6);
  EXPECT_THAT(watch_encoder({}, {.allow = {"pow@*layer_norm"}}), IsOk());
}

TEST(Naming, InsideAScopeTheInferredModuleHasAFieldOfItsOwn) {
  const Finding plain = watch_encoder({}).findings().at(0);
  EXPECT_EQ(plain.module, plain.scope);
  const example::Encoder model = example::make_encoder({}, at::kHalf);
  Watch watch({.model = model.modules});
  {
    const Scope scope("prefill");
    model.forward(example::make_ids(8));
  }
  const Report report = watch.finish();
  EXPECT_EQ(report.findings().at(0).scope, "prefill");
  EXPECT_EQ(report.findings().at(0).module, plain.scope);
  EXPECT_THAT(report.to_text(), HasSubstr("\n  module  " + plain.scope + "\n"));
}

TEST(Naming, ABackwardOpHasItsForwardOpsModule) {
  torch::nn::Module model;
  const auto add_layer = [&](const char* name, double weight) {
    return model.register_module(name, std::make_shared<torch::nn::Module>())
        ->register_parameter("weight", filled(weight, {8, 8}));
  };
  const std::array weights = {add_layer("in", 0.01), add_layer("up", 100), add_layer("out", 0.125)};
  Watch watch({.model = model});
  at::Tensor x = filled(0.01);
  for (const at::Tensor& weight : weights) x = x.mm(weight);
  x.backward(filled(1000));
  const Finding finding = watch.finish().findings().at(0);
  EXPECT_EQ(finding.op + "@" + finding.scope, "aten::mm@up");
  EXPECT_EQ(finding.module, "up");
}

TEST(Naming, ANullModelIsRefused) {
  EXPECT_THAT([] { return Modules(std::shared_ptr<torch::nn::Module>()); }, Refused("null"));
}

TEST(Naming, ScopesNestAndGiveTheirLineWhereTheStackHasNone) {
  const at::Tensor x = filled(300);
  Watch watch;
  int line = 0;
  {
    const Scope outer("decoder");
    {
      const Scope inner((line = __LINE__, "norm"));
      static_cast<void>(x * x);
    }
    static_cast<void>(x + x);
  }
  static_cast<void>(x - 1);
  const Report report = watch.finish();
  EXPECT_THAT(places(report), ElementsAre("mul@decoder.norm", "add@decoder", "sub@"));
  EXPECT_THAT(report.findings().at(0).source,
              ::testing::EndsWith("naming_test.cpp:" + std::to_string(line)));
}

[[gnu::noinline]] std::shared_ptr<const detail::ReturnAddresses> addresses_below(int depth) {
  if (depth == 0) return detail::return_addresses();
  auto found = addresses_below(depth - 1);
  return found;
}

TEST(ReturnAddresses, AStackIsRecognisedOnlyIfAllItsCallersAreTheSame) {
  std::vector<std::shared_ptr<const detail::ReturnAddresses>> stacks;
  for (int round = 0; round < 2; ++round) {
    stacks.push_back(addresses_below(3));
    stacks.push_back(addresses_below(3));
    stacks.push_back(addresses_below(4));
  }
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_EQ(*stacks[i], *stacks[i + 3]);
    EXPECT_NE(*stacks[i], *stacks[(i + 1) % 3]);
  }
#ifdef __x86_64__
  EXPECT_EQ(stacks[0], stacks[3]) << "it was unwound again";
#endif
}

}  // namespace
}  // namespace halfwatch
