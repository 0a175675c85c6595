#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/codegen/fuser/interface.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <future>

#include "support/support.h"
#include "torch_private/script_frames.h"

namespace torch::jit::tensorexpr {
TORCH_API bool& getTEMustUseLLVMOnCPU();  // declared here, since its header needs LLVM's
}

namespace halfwatch {
namespace {

using torch::jit::Module;

Module norm() {
  Module module("Norm");
  module.register_parameter("weight", filled(1, {8}), /*is_buffer=*/false);
  module.define(
      "def forward(self, x):\n  return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, "
      "keepdim=True) + 1e-6))\n");
  return module;
}

/// Two lists whose elements have the same names and the same class.
Module model(const std::string& forward) {
  Module root("Model");
  for (const char* name : {"encoder", "decoder"}) {
    Module list("ModuleList");
    list.register_module("first", norm());
    root.register_module(name, list);
  }
  root.define(forward + "\n");
  return root;
}

TEST(TorchScript, RepairWritesAModelThatIsRightInFp16) {
  Module module = model(
      "def forward(self, x):\n  return self.decoder.first.forward(self.encoder.first.forward(x) * "
      "300)");
  module.to(at::kFloat);
  const at::Tensor x = at::linspace(1, 2, 32).view({4, 8});
  auto [fixed, plan] = repair(module, {{x}, {x * 2}});
  EXPECT_THAT(plan.advice, ElementsAre(Field(&Plan::Advice::modules, "decoder.first")));
  EXPECT_EQ(plan.narrow_weights, 1);
  const auto [output, report] =
      run([&fixed = fixed, &x] { return fixed.forward({x.to(at::kHalf)}); });
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(output.toTensor().scalar_type(), at::kHalf);
  EXPECT_TRUE(output.toTensor().to(at::kFloat).allclose(module.forward({x}).toTensor(), 0.005));
  EXPECT_THAT([&] { repair(module, {{x}}, at::kHalf, {.tolerance = 1e-6}); },
              Refused("no repair for fp16"));
  EXPECT_THAT([&] { repair(module, {{x, x}}); }, Refused("input 1"));
}

std::vector<std::string> scopes_of_pow(const Report& report) {
  std::vector<std::string> scopes;
  for (const OpRecord& op : report.ops()) {
    if (op.op == "aten::pow") scopes.push_back(op.scope);
  }
  return scopes;
}

TEST(TorchScript, NamesFollowTheBranchThatEachPassTakes) {
  Module module = model(
      "def forward(self, x, n: int):\n  for i in range(n, n + 2):\n    if i % 2 == 0:\n"
      "      x = self.encoder.first.forward(x)\n    else:\n"
      "      x = self.decoder.first.forward(x)\n  return x");
  const Modules shared = module;
  const std::array<std::string, 2> names{"encoder.first", "decoder.first"};
  for (int n = 0; n < 8; ++n) {
    const torch::jit::GraphOptimizerEnabledGuard inlined(n >= 4);
    const auto forward = [&] { return module.forward({filled(1), n}); };
    EXPECT_THAT(scopes_of_pow(run(forward, {.model = shared}).report),
                ElementsAre(names.at(n % 2), names.at(1 - (n % 2))));
  }
}

TEST(TorchScript, CodeThatHasGoneLeavesNoNameToOtherCode) {
  const Modules shared = model("def forward(self, x):\n  return x");
  for (int round = 0; round < 20; ++round) {
    const std::string list = round % 2 == 0 ? "encoder" : "decoder";
    Module caller("Caller");
    caller.register_module(list, norm());
    caller.define("def forward(self, x):\n  return self." + list + ".forward(x)\n");
    const Report report =
        run([&] { return caller.forward({filled(1)}); }, {.model = shared}).report;
    EXPECT_THAT(scopes_of_pow(report), ElementsAre(list));
  }
}

// Names would still be right without them, but slow.
TEST(TorchScript, TheInterpretersFramesAreFoundOnEveryThread) {
  Module module = norm();
  const auto frames_at_a_finding = [&] {
    size_t frames = 0;
    const auto count = [&](const Finding&) { frames = detail::script_frames().size(); };
    run([&] { return module.forward({filled(300)}); },
        {.callback = count, .strict = true, .synchronous = true});
    EXPECT_TRUE(detail::script_frames().empty());
    return frames;
  };
  EXPECT_EQ(frames_at_a_finding(), 1);
  EXPECT_EQ(std::async(std::launch::async, frames_at_a_finding).get(), 1);
}

TEST(TorchScript, PathsIncludeContainersAlsoOnceOptimised) {
  Module module = model(
      "def forward(self, x):\n  return self.decoder.first.forward(self.encoder.first.forward(x) * "
      "300)");
  for (int round = 0; round < 4; ++round) {
    const auto [output, report] =
        run([&] { return module.forward({filled(2)}); }, {.model = module});
    ASSERT_THAT(report, AllOf(Found(Kind::overflow, "aten::pow"),
                              FirstScope(::testing::EndsWith("coder.first"))));
    EXPECT_EQ(report.ops().at(1).scope, "encoder.first");
    EXPECT_EQ(report.ops().back().scope, "decoder.first");
    EXPECT_EQ(report.findings()[0].scope, "decoder.first");
    EXPECT_TRUE(same_bits(output.toTensor(), module.forward({filled(2)}).toTensor()));
  }
}

ON_EVERY_SCANNER(Fusion);

TEST_P(Fusion, HidesNoOpAndChangesNoBit) {
  // Wheels fuse only for GPUs; this makes the CPU do so too.
  const bool needed_llvm = std::exchange(torch::jit::tensorexpr::getTEMustUseLLVMOnCPU(), false);
  const bool could_fuse = torch::jit::canFuseOnCPU();
  torch::jit::overrideCanFuseOnCPU(true);
  Module module("Fused");
  module.define("def forward(self, x):\n  return x * torch.rsqrt(x * x + 1) + torch.sigmoid(x)\n");
  const at::Tensor x = values({0.3, 1.7, 1e20, 4.1}, at::kFloat);
  at::Tensor unwatched;
  for (int round = 0; round < 4; ++round) unwatched = module.forward({x}).toTensor();
  const std::string graph = torch::jit::lastExecutedOptimizedGraph()->toString();
  const auto [output, report] = run([&] { return module.forward({x}).toTensor(); });
  torch::jit::overrideCanFuseOnCPU(could_fuse);
  torch::jit::tensorexpr::getTEMustUseLLVMOnCPU() = needed_llvm;

  ASSERT_THAT(graph, HasSubstr("TensorExprGroup"));
  EXPECT_THAT(report, Found(Kind::overflow, "aten::mul"));
  EXPECT_EQ(report.counts().observed, 6);
  EXPECT_TRUE(same_bits(output, unwatched));
}

}  // namespace
}  // namespace halfwatch
