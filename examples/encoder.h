#pragma once

// A small T5-style encoder with seeded weights.

#include <ATen/core/Tensor.h>
#include <halfwatch/modules.h>

#include <functional>

namespace example {

struct EncoderConfig {
  int64_t vocabulary = 256;
  int64_t width = 64;
  int64_t heads = 4;
  int64_t layers = 4;
  /// Trained T5s carry a few channels that grow from layer to layer; this is their first size.
  double outlier = 40;
  bool norm_in_fp32 = false;
};

/// The torch::nn model behind a small front, which spares its users the compile time of torch::nn.
struct Encoder {
  /// From token ids [batch, tokens] to hidden states [batch, tokens, width].
  std::function<at::Tensor(const at::Tensor&)> forward;
  halfwatch::Modules modules;
};

Encoder make_encoder(const EncoderConfig& config, at::ScalarType dtype,
                     at::Device device = at::kCPU);

at::Tensor make_ids(int64_t tokens, uint64_t seed = 1);

}  // namespace example
