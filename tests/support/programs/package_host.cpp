// package_host PACKAGE VALUE THREADS: runs a package on a 3x64 tensor of VALUE in fp16, from that
// many threads on one loader, and knows nothing of halfwatch.
// tests/python/torch_private/test_packages.py runs it.

#include <ATen/ops/full.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <thread>

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const int count = std::stoi(argv[3]);
  torch::inductor::AOTIModelPackageLoader loader(argv[1], "model", false, count);
  const std::vector<at::Tensor> inputs{at::full({3, 64}, std::stod(argv[2]), at::kHalf)};
  std::vector<float> firsts(count);
  {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (float& first : firsts)
      threads.emplace_back([&] { first = loader.run(inputs)[0].const_data_ptr<at::Half>()[0]; });
  }
  std::cout << firsts.back() << '\n';
}
