#include "encoder.h"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

namespace example {
namespace {

namespace nn = torch::nn;

nn::Linear linear(int64_t in, int64_t out) {
  return nn::Linear(nn::LinearOptions(in, out).bias(false));
}

struct RmsNorm : nn::Module {
  explicit RmsNorm(const EncoderConfig& config)
      : weight(register_parameter("weight", torch::ones(config.width))),
        in_fp32(config.norm_in_fp32) {}

  at::Tensor forward(const at::Tensor& input) const {
    const at::Tensor x = in_fp32 ? input.to(at::kFloat) : input;
    const at::Tensor scaled = x * torch::rsqrt(x.pow(2).mean(-1, /*keepdim=*/true) + 1e-6);
    return weight * (in_fp32 ? scaled.to(input.scalar_type()) : scaled);
  }

  at::Tensor weight;
  bool in_fp32;
};

struct Attention : nn::Module {
  explicit Attention(const EncoderConfig& config)
      : heads(config.heads),
        layer_norm(register_module("layer_norm", std::make_shared<RmsNorm>(config))),
        q(register_module("q", linear(config.width, config.width))),
        k(register_module("k", linear(config.width, config.width))),
        v(register_module("v", linear(config.width, config.width))),
        o(register_module("o", linear(config.width, config.width))) {}

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor normed = layer_norm->forward(x);
    const auto split = [&](nn::Linear& projection) {
      return projection(normed).view({x.size(0), x.size(1), heads, -1}).transpose(1, 2);
    };
    const at::Tensor query = split(q);
    const at::Tensor key = split(k);
    const at::Tensor value = split(v);
    const at::Tensor weights = query.matmul(key.transpose(2, 3)).softmax(-1);
    return x + o(weights.matmul(value).transpose(1, 2).reshape(x.sizes()));
  }

  int64_t heads;
  std::shared_ptr<RmsNorm> layer_norm;
  nn::Linear q, k, v, o;
};

struct FeedForward : nn::Module {
  FeedForward(const EncoderConfig& config, double outlier)
      : layer_norm(register_module("layer_norm", std::make_shared<RmsNorm>(config))),
        wi(register_module("wi", linear(config.width, 4 * config.width))),
        wo(register_module("wo", linear(4 * config.width, config.width))) {
    const torch::NoGradGuard no_grad;
    wo->weight[0] = outlier / static_cast<double>(config.width);
  }

  at::Tensor forward(const at::Tensor& x) { return x + wo(wi(layer_norm->forward(x)).relu()); }

  std::shared_ptr<RmsNorm> layer_norm;
  nn::Linear wi, wo;
};

struct Block : nn::Module {
  Block(const EncoderConfig& config, double outlier)
      : attention(register_module("attention", std::make_shared<Attention>(config))),
        feed_forward(
            register_module("feed_forward", std::make_shared<FeedForward>(config, outlier))) {}

  std::shared_ptr<Attention> attention;
  std::shared_ptr<FeedForward> feed_forward;
};

struct Stack : nn::Module {
  explicit Stack(const EncoderConfig& config)
      : embed(register_module("embed", nn::Embedding(config.vocabulary, config.width))),
        block(register_module("block", nn::ModuleList())) {
    double outlier = config.outlier;
    for (int64_t i = 0; i < config.layers; ++i, outlier *= 4)
      block->push_back(std::make_shared<Block>(config, outlier));
    final_layer_norm = register_module("final_layer_norm", std::make_shared<RmsNorm>(config));
  }

  at::Tensor forward(const at::Tensor& ids) {
    at::Tensor x = embed(ids);
    for (const auto& module : *block) {
      auto& layer = static_cast<Block&>(*module);
      x = layer.feed_forward->forward(layer.attention->forward(x));
    }
    return final_layer_norm->forward(x);
  }

  nn::Embedding embed;
  nn::ModuleList block;
  std::shared_ptr<RmsNorm> final_layer_norm;
};

}  // namespace

Encoder make_encoder(const EncoderConfig& config, at::ScalarType dtype, at::Device device) {
  torch::manual_seed(0);
  auto encoder = std::make_shared<Stack>(config);
  encoder->to(device, dtype);
  encoder->eval();
  for (at::Tensor& parameter : encoder->parameters()) parameter.requires_grad_(false);
  return {[encoder](const at::Tensor& ids) { return encoder->forward(ids); }, encoder};
}

at::Tensor make_ids(int64_t tokens, uint64_t seed) {
  torch::manual_seed(seed);
  return torch::randint(EncoderConfig().vocabulary, {1, tokens});
}

}  // namespace example
