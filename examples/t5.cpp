// Diagnoses the real t5-small encoder, as export_t5.py writes it.
//
// Usage: t5 <folder>

#include <halfwatch/halfwatch.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

namespace {

halfwatch::Report watch_t5(const std::filesystem::path& folder, at::ScalarType dtype) {
  torch::jit::Module model = torch::jit::load(folder / "t5.pt");
  model.to(dtype);
  const c10::InferenceMode inference;
  std::ifstream file(folder / "ids.pt", std::ios::binary);
  const c10::IValue ids = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});

  halfwatch::Watch watch;
  watch.name_modules(model);
  const at::Tensor output = model.forward({ids}).toTensor();
  halfwatch::Report report = watch.finish();

  const halfwatch::Stats stats = halfwatch::stats(output);
  std::cout << "In " << dtype << ", " << stats.zeros << " of " << stats.numel
            << " outputs are zero.\n\n"
            << report << '\n';
  return report;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || !std::filesystem::exists(std::filesystem::path(argv[1]) / "t5.pt")) {
    std::cerr << "usage: t5 <folder that export_t5.py wrote>\n";
    return 2;
  }
  const std::filesystem::path folder = argv[1];
  const halfwatch::Report narrow = watch_t5(folder, at::kHalf);
  const halfwatch::Report wide = watch_t5(folder, at::kFloat);
  narrow.save(folder / "t5.html");

  std::string module;
  std::ifstream(folder / "first_overflow.txt") >> module;
  const auto& first = narrow.first();
  const bool confirmed = first && first->op == "aten::pow" && first->scope == module;
  std::cout << "In an fp32 run without halfwatch, the first square past 65504 is in " << module
            << (confirmed ? ": the same place.\n" : ": NOT the same place.\n")
            << "The picture: " << (folder / "t5.html").string() << '\n';
  return confirmed && wide.ok() ? 0 : 1;
}
