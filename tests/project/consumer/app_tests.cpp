#include <halfwatch/gtest.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <thread>

#include "model.h"

namespace {

void check(double value) {
  const torch::Tensor x = torch::full({2, 8}, value, torch::kHalf);
  EXPECT_NO_OVERFLOW(Norm().forward(x));
}

TEST(Installed, Passes) { check(3); }
TEST(Installed, MustFail) { check(300); }

class Aoti : public ::testing::Test {
 protected:
  static torch::Tensor input(double value) { return torch::full({4, 8}, value, torch::kHalf); }

  torch::inductor::AOTIModelPackageLoader loader{"package.pt2"};
};

TEST_F(Aoti, APlainWatchIsNeverOk) {
  const torch::Tensor x = input(1);
  const std::vector<std::function<torch::Tensor()>> calls = {
      [&] { return loader.run({x})[0]; }, [&] { return loader.run({x + 1})[0]; },
      [&] { return loader.run({x})[0].sum(); }};
  for (const auto& call : calls) {
    const halfwatch::Report report = halfwatch::run(call).report;
    EXPECT_FALSE(report.ok());
    EXPECT_THAT(report.to_text(), ::testing::HasSubstr("halfwatch compile model.pt2"));
  }
  EXPECT_NO_OVERFLOW(x + x);
}

TEST_F(Aoti, APackageThatMakesNoStrayCallIsNoticed) {
  torch::inductor::AOTIModelPackageLoader pointwise("pointwise.pt2");
  const torch::Tensor x = input(1);
  halfwatch::Watch watch;
  const auto outputs = pointwise.run({x + 1});
  EXPECT_FALSE(watch.finish().ok());
}

// Through the installed library, which the suite's own programs do not link.
TEST(Installed, PassesOnlyIfItsThreadDoes) {
  const auto on_a_thread = [](double value) {
    const torch::Tensor x = torch::full({8}, value, torch::kHalf);
    return halfwatch::run([&] { std::thread([&] { return Norm().forward(x); }).join(); }).report;
  };
  EXPECT_THAT(on_a_thread(3), halfwatch::IsOk());
  EXPECT_THAT(on_a_thread(300), halfwatch::FirstOp("pow"));
}

TEST_F(Aoti, InputsAndOutputsAreChecked) {
  const auto [outputs, report] = halfwatch::run_package(loader, {input(1)});
  EXPECT_TRUE(outputs.at(0).equal(loader.run({input(1)})[0]));
  EXPECT_FALSE(report.ok());
  EXPECT_EQ(report.findings().size(), 0);
  EXPECT_EQ(report.unobserved().size(), 1);
  EXPECT_THAT(halfwatch::run_package(loader, {input(1)}, {.allow_unobserved = true}).report,
              halfwatch::IsOk());
  EXPECT_THAT(halfwatch::run_package(loader, {input(60000)}).report,
              halfwatch::FirstOp("output 0"));
  EXPECT_THAT(halfwatch::run_package(loader, {input(NAN)}).report, halfwatch::FirstOp("input 0"));
}

TEST_F(Aoti, MustFail) { EXPECT_NO_OVERFLOW(loader.run({input(1)})); }

// What the manual's snippets take for granted. The model overflows on 300 * x.
class Manual : public ::testing::Test {
 protected:
  std::shared_ptr<Norm> model = std::make_shared<Norm>();
  torch::Tensor x = torch::full({2, 8}, 3, torch::kHalf);
};

}  // namespace

#if __has_include("manual.inc")
#include "manual.inc"
#endif
