#include "decoder.h"

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

namespace example {
namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 256;
constexpr int64_t kWidth = 64;
constexpr int64_t kHeads = 4;
constexpr int64_t kLayers = 3;
constexpr int64_t kNewTokens = 4;

nn::Linear linear(int64_t in, int64_t out) {
  return nn::Linear(nn::LinearOptions(in, out).bias(false));
}

struct RmsNorm : nn::Module {
  at::Tensor forward(const at::Tensor& x) const {
    const at::Tensor squares = x * x;  // fault: norm
    return weight * (x * torch::rsqrt(squares.mean(-1, /*keepdim=*/true) + 1e-6));
  }

  at::Tensor weight = register_parameter("weight", torch::ones(kWidth));
};

struct Cache {
  at::Tensor keys;  // [batch, heads, capacity, head width]
  at::Tensor values;
};

struct Attention : nn::Module {
  at::Tensor forward(const at::Tensor& x, const Cache& cache, int64_t past) {
    const int64_t tokens = x.size(1);
    const auto split = [&](const at::Tensor& all) {
      return all.view({x.size(0), tokens, kHeads, -1}).transpose(1, 2);
    };
    const at::Tensor query = split(q(x));
    cache.keys.narrow(2, past, tokens).copy_(split(k(x)));
    const at::Tensor value = split(v(x).to(at::kFloat) * value_gain);
    cache.values.narrow(2, past, tokens).copy_(value);  // fault: cache
    const at::Tensor keys = cache.keys.narrow(2, 0, past + tokens);
    const at::Tensor scores = query.matmul(keys.transpose(2, 3));  // fault: scores
    const at::Tensor mask =
        torch::full({tokens, past + tokens}, -65504, x.options()).triu(past + 1);
    const at::Tensor weights = (scores * 0.25 + mask).softmax(-1);
    const at::Tensor mixed = weights.matmul(cache.values.narrow(2, 0, past + tokens));
    return o(mixed.transpose(1, 2).reshape(x.sizes()));
  }

  nn::Linear q = register_module("q", linear(kWidth, kWidth));
  nn::Linear k = register_module("k", linear(kWidth, kWidth));
  nn::Linear v = register_module("v", linear(kWidth, kWidth));
  nn::Linear o = register_module("o", linear(kWidth, kWidth));
  double value_gain = 1;
};

struct GatedMlp : nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor opened = torch::silu(gate(x));
    const at::Tensor raised = up(x);
    return down(opened * raised);  // fault: gate
  }

  nn::Linear gate = register_module("gate", linear(kWidth, 2 * kWidth));
  nn::Linear up = register_module("up", linear(kWidth, 2 * kWidth));
  nn::Linear down = register_module("down", linear(2 * kWidth, kWidth));
};

struct Layer : nn::Module {
  at::Tensor forward(at::Tensor x, const Cache& cache, int64_t past) const {
    x = x + attention->forward(attention_norm->forward(x), cache, past);
    return x + mlp->forward(mlp_norm->forward(x));
  }

  template <class Part>
  std::shared_ptr<Part> add(const std::string& name) {
    return register_module(name, std::make_shared<Part>());
  }

  std::shared_ptr<RmsNorm> attention_norm = add<RmsNorm>("attention_norm");
  std::shared_ptr<Attention> attention = add<Attention>("attention");
  std::shared_ptr<RmsNorm> mlp_norm = add<RmsNorm>("mlp_norm");
  std::shared_ptr<GatedMlp> mlp = add<GatedMlp>("mlp");
};

struct Model : nn::Module {
  Model() {
    const auto list = register_module("layers", std::make_shared<nn::Module>());
    for (int64_t i = 0; i < kLayers; ++i)
      layers.push_back(list->register_module(std::to_string(i), std::make_shared<Layer>()));
  }

  at::Tensor generate(int64_t batch, int64_t tokens) {
    const auto zeros = [&] {
      return torch::zeros({batch, kHeads, tokens + kNewTokens, kWidth / kHeads}, at::kHalf);
    };
    std::vector<Cache> caches(kLayers);
    for (Cache& cache : caches) cache = {zeros(), zeros()};
    at::Tensor ids = torch::arange(batch * tokens).remainder(kVocabulary).view({batch, tokens});
    at::Tensor logits;
    for (int64_t past = 0; past < tokens + kNewTokens;) {
      at::Tensor x = embed(ids);
      for (int64_t i = 0; i < kLayers; ++i) x = layers[i]->forward(x, caches[i], past);
      logits = head(x.select(1, -1));
      past += ids.size(1);
      ids = logits.argmax(-1, /*keepdim=*/true);
    }
    return logits;
  }

  nn::Embedding embed = register_module("embed", nn::Embedding(kVocabulary, kWidth));
  nn::Linear head = register_module("head", linear(kWidth, kVocabulary));
  std::vector<std::shared_ptr<Layer>> layers;
};

void plant(const std::string& fault, const Layer& layer) {
  const torch::NoGradGuard no_grad;
  if (fault == "norm") {
    layer.attention->o->weight *= 3000;
  } else if (fault == "gate") {
    layer.mlp->gate->weight *= 400;
    layer.mlp->up->weight *= 400;
  } else if (fault == "scores") {
    layer.attention->q->weight *= 400;
    layer.attention->k->weight *= 400;
  } else if (fault == "cache") {
    layer.attention->value_gain = 1e5;
  } else if (fault == "drift") {  // nothing overflows yet, but a baseline shows it
    layer.attention->q->weight *= 30;
  } else if (fault != "none") {
    throw std::invalid_argument("the faults are none, norm, gate, scores, cache and drift");
  }
}

}  // namespace

Decoder make_decoder(const std::string& fault) {
  torch::manual_seed(0);
  const auto model = std::make_shared<Model>();
  plant(fault, *model->layers[1]);
  model->to(at::kHalf);
  return {[model](int64_t batch, int64_t tokens) {
            const c10::InferenceMode inference;
            return model->generate(batch, tokens);
          },
          model};
}

}  // namespace example
