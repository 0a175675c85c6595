#include <halfwatch/halfwatch.h>

#include <iostream>

#include "model.h"

int main() {
  const auto model = std::make_shared<Norm>();
  const torch::Tensor x = torch::full({2, 8}, 300, torch::kHalf);
  std::cerr << halfwatch::run([&] { return model->forward(x); }, {.model = model}).report;
}
