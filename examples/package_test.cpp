// Tests of a compiled model, as an application would have them. export_package.py writes the
// packages.
//
// Usage: package_test <folder>

#include <halfwatch/gtest.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

namespace {

using torch::inductor::AOTIModelPackageLoader;

std::filesystem::path folder;

at::Tensor sentence() {
  std::ifstream file(folder / "ids.pt", std::ios::binary);
  return torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}}).toTensor();
}

TEST(FlanT5, IsSoundInFp32) {
  AOTIModelPackageLoader encoder(folder / "fp32.pt2");
  const at::Tensor ids = sentence();
  EXPECT_NO_OVERFLOW(encoder.run({ids}));
}

TEST(FlanT5, OverflowsInFp16) {
  AOTIModelPackageLoader encoder(folder / "fp16.pt2");
  const at::Tensor ids = sentence();
  const auto [outputs, report] = halfwatch::run([&] { return encoder.run({ids}); });
  std::cout << report;
  EXPECT_THAT(report, halfwatch::FirstScope("encoder.block.6.layer.1.DenseReluDense.wo"));
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc != 2 || !std::filesystem::exists(std::filesystem::path(argv[1]) / "fp16.pt2")) {
    std::cerr << "usage: package_test <folder that export_package.py wrote>\n";
    return 2;
  }
  folder = argv[1];
  return RUN_ALL_TESTS();
}
