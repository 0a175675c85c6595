// What halfwatch assumes of LibTorch's insides. script_test.cpp has the interpreter's frames,
// collectives_test.cpp the works of torch.distributed, and test_results.py what Python holds.

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include <future>

#include "support/support.h"
#include "torch_private/autograd.h"
#include "torch_private/no_hook.h"
#include "torch_private/tensors.h"
#include "torch_private/thread_state.h"

namespace halfwatch::detail {
namespace {

TEST(TorchPrivate, TheHooksKeyLiesAboveAutocastAndAutograd) {
  const auto above = [](c10::DispatchKey other) {
    return c10::DispatchKeySet({kHookKey, other}).highestPriorityTypeId() == kHookKey;
  };
  EXPECT_TRUE(above(c10::DispatchKey::AutocastCPU) && above(c10::DispatchKey::AutogradCPU) &&
              above(c10::DispatchKey::Python));
}

TEST(TorchPrivate, LaunchedWorkGetsTheCarriedObject) {
  std::thread([] {
    const auto object = std::make_shared<Carried>();
    carry(object);
    std::promise<const void*> seen;
    at::launch([&] { seen.set_value(carried()->get()); });
    EXPECT_EQ(seen.get_future().get(), object.get());
  }).join();
}

struct Where {
  bool in_backward;
  std::optional<NodeNumber> node;

  static Where now() { return {detail::in_backward(), running_node()}; }
};

struct Spy : torch::autograd::Function<Spy> {
  static inline Where in_forward;
  static inline Where in_gradient;

  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    in_forward = Where::now();
    return x * 2;
  }
  static auto backward(torch::autograd::AutogradContext* /*context*/,
                       torch::autograd::variable_list gradients) {
    in_gradient = Where::now();
    return gradients;
  }
};

TEST(TorchPrivate, AutogradSaysWhereItIs) {
  const NodeNumber made = next_node();
  Spy::apply(at::ones({}).requires_grad_()).backward();
  EXPECT_FALSE(Spy::in_forward.in_backward);
  EXPECT_TRUE(Spy::in_gradient.in_backward);
  EXPECT_EQ(Spy::in_gradient.node, made);
  EXPECT_FALSE(in_autograd_function() || in_backward() || running_node());
}

TEST(TorchPrivate, AViewHoldsOneReferenceToItsBase) {
  const at::Tensor base = filled(1);
  EXPECT_EQ(references_to(base).from_cpp, 0);
  const at::Tensor view = base[1].narrow(0, 2, 3);
  EXPECT_EQ(references_to(base).from_cpp, 1);
  EXPECT_TRUE(base_of(view).is_same(base));
  EXPECT_FALSE(base_of(base).defined() || references_to(base).from_python);
}

TEST(TorchPrivate, ATensorCanBeMadeOverAStorage) {
  const at::Tensor all = at::arange(12.0);
  const at::Tensor part = over(all.storage(), at::kFloat, {2, 2}, {4, 1}, 1);
  EXPECT_TRUE(part.equal(all.view({3, 4}).narrow(0, 0, 2).narrow(1, 1, 2)));
  EXPECT_EQ(bytes_to_end(part.sizes(), part.strides(), at::kFloat, 1), 7 * 4);
  EXPECT_EQ(address_of(*all.storage().unsafeGetStorageImpl()), all.data_ptr());
  EXPECT_EQ(packed_values(all.to_sparse()).numel(), 11);
}

}  // namespace
}  // namespace halfwatch::detail
