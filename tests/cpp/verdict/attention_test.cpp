// The reference that stands for CUDA's fused attention in a replay, against LibTorch's plain ops.

#include "ops/model.h"

#include "support/support.h"

namespace halfwatch {
namespace {

std::vector<at::Tensor> attend(const std::string& name, const std::vector<c10::IValue>& args) {
  const std::string op = "aten::_scaled_dot_product_" + name;
  const detail::Op& found =
      detail::classify(c10::Dispatcher::singleton().findSchemaOrThrow(op.c_str(), ""));
  return found.model->run(found, args);
}

at::Tensor leaf(at::IntArrayRef shape) { return at::randn(shape, at::kDouble).requires_grad_(); }

TEST(Attention, EfficientForwardAndBackwardAreAutograds) {
  at::manual_seed(0);
  for (const int64_t keys : {5, 300000}) {  // the second takes several tiles
    for (const bool causal : {false, true}) {
      const at::Tensor query = leaf({2, 1, 5, 2});
      const at::Tensor key = leaf({2, 1, keys, 2});
      const at::Tensor value = leaf({2, 1, keys, 3});
      const at::Tensor bias = leaf({2, 1, 5, keys});
      const at::Tensor seed = at::randn({2, 1, 5, 3}, at::kDouble);
      const at::Tensor hidden = at::full({5, keys}, causal ? -kInf : 0).triu(1);
      const at::Tensor output =
          (query.matmul(key.mT()) * 0.7 + bias + hidden).softmax(-1).matmul(value);
      output.backward(seed);

      const at::NoGradGuard no_grad;
      EXPECT_TRUE(attend("efficient_attention", {query, key, value, bias, true, 0.0, causal, 0.7})
                      .at(0)
                      .allclose(output));
      const at::Tensor unread;
      const auto gradients = attend("efficient_attention_backward",
                                    {seed, query, key, value, bias, unread, unread, unread, unread,
                                     0.0, std::array{true, true, true, true}, causal, 0.7});
      const std::array leaves{query, key, value, bias};
      for (size_t i = 0; i < leaves.size(); ++i)
        EXPECT_TRUE(gradients.at(i).allclose(leaves[i].grad())) << i;
    }
  }
}

TEST(Attention, FlashSharesKeysAmongHeadsAndEndsItsTriangleAtTheLastKey) {
  at::manual_seed(0);
  const at::NoGradGuard no_grad;
  const at::Tensor query = leaf({1, 4, 3, 8});
  const at::Tensor key = leaf({1, 2, 7, 8});
  const at::Tensor value = leaf({1, 2, 7, 8});
  const at::Tensor expected = at::scaled_dot_product_attention(
      query, key, value, at::ones({3, 7}, at::kBool).tril(4), 0, false, {}, /*enable_gqa=*/true);
  EXPECT_TRUE(attend("flash_attention", {query, key, value, 0.0, true, false, c10::IValue()})
                  .at(0)
                  .allclose(expected));
}

}  // namespace
}  // namespace halfwatch
