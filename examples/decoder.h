#pragma once

// A small decoder with a KV cache, in fp16. It knows nothing of halfwatch.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>

namespace torch::nn {
class Module;
}

namespace example {

struct Decoder {
  /// Reads a prompt of that many tokens, and then decodes a few more. Returns the last logits.
  std::function<at::Tensor(int64_t batch, int64_t tokens)> generate;
  std::shared_ptr<torch::nn::Module> model;
};

/// `fault` is "none", or which part of the second layer gets weights that are too large: "norm",
/// "gate", "scores" or "cache"; or "drift", which only costs headroom. Throws std::invalid_argument
/// for anything else.
Decoder make_decoder(const std::string& fault);

}  // namespace example
