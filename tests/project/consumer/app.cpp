#include <halfwatch/halfwatch.h>

#include <iostream>

#include "model.h"

int main() {
  const auto model = std::make_shared<Norm>();
  const torch::Tensor x = torch::full({2, 8}, 300, torch::kHalf);
#if __has_include("app.inc")
#include "app.inc"
#endif
}
