#pragma once

#include <torch/nn/module.h>

struct Norm : torch::nn::Module {
  Norm() : weight(register_parameter("weight", torch::ones(8, torch::kHalf))) {}

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    return weight * x * x.pow(2).mean(-1, true).rsqrt();
  }

  torch::Tensor weight;
};
