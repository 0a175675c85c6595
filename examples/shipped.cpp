// Runs a repaired model, and is not linked with halfwatch.
//
// Usage: shipped <fixed.pt> <inputs> <outputs>. Both files hold a list of tensors, as torch.save
// writes it.

#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: shipped <fixed.pt> <inputs> <outputs>\n";
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  std::ifstream file(argv[2], std::ios::binary);
  const c10::IValue inputs =
      torch::jit::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));

  const c10::NoGradGuard no_grad;
  c10::impl::GenericList outputs(c10::AnyType::get());
  for (const c10::IValue& input : inputs.toListRef()) outputs.push_back(model.forward({input}));
  const std::vector<char> bytes = torch::jit::pickle_save(outputs);
  return std::ofstream(argv[3], std::ios::binary).write(bytes.data(), std::ssize(bytes)) ? 0 : 1;
}
