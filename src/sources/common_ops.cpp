#include "sources/common_ops.h"

#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/any_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/clamp_ops.h>
#include <ATen/ops/contiguous_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/dropout_ops.h>
#include <ATen/ops/embedding_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/isinf_ops.h>
#include <ATen/ops/layer_norm_ops.h>
#include <ATen/ops/linear_ops.h>
#include <ATen/ops/masked_fill_ops.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/reshape_ops.h>
#include <ATen/ops/rms_norm_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/softmax_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/tanh_ops.h>
#include <ATen/ops/to_ops.h>
#include <ATen/ops/type_as_ops.h>
#include <ATen/ops/where_ops.h>

#include <array>

#include "sources/hook.h"
#include "sources/views.h"

namespace halfwatch::detail {
namespace {

/// The arguments as IValues that only borrow their tensors. To count a reference to a tensor that
/// Python knows can mean taking the GIL.
template <class... Args>
class Boxed {
 public:
  [[gnu::always_inline]] explicit Boxed(const Args&... args) : values{box(args)...} {}
  Boxed(const Boxed&) = delete;
  Boxed& operator=(const Boxed&) = delete;
  [[gnu::always_inline]] ~Boxed() {
    c10::IValue* next = values.data();
    ((kBorrowed<Args> ? void(++next) : std::destroy_at(next++)), ...);
  }

  union {
    std::array<c10::IValue, sizeof...(Args)> values;
  };

 private:
  template <class T>
  static constexpr bool kBorrowed =
      std::is_same_v<T, at::Tensor> || std::is_same_v<T, std::optional<at::Tensor>>;

  static c10::IValue box(const at::Tensor& tensor) {
    return c10::MaybeOwnedTraits<at::Tensor>::createBorrow(tensor);
  }
  static c10::IValue box(const std::optional<at::Tensor>& tensor) {
    return tensor ? box(*tensor) : c10::IValue();
  }
  /// IValue would check the range of every alpha.
  static c10::IValue box(const at::Scalar& number) {
    if (number.isSymbolic() || number.type() != at::kLong) return number;
    return *static_cast<const int64_t*>(number.data_ptr());
  }
  template <class T>
  static c10::IValue box(const T& value) {
    return value;
  }
};

[[gnu::noinline]] at::Tensor by_fallback(const Op& op, c10::DispatchKeySet keys, Arguments args) {
  torch::jit::Stack stack = args.vec();
  fallback(op.handle.value(), keys, &stack);
  return std::move(stack.back()).toTensor();
}

template <class Aten, class Signature = Aten::schema>
struct Kernel;

template <class Aten, class First, class... Rest>
struct Kernel<Aten, at::Tensor(First, Rest...)> {
  static at::Tensor call(c10::DispatchKeySet keys, First first, Rest... rest) {
    static const Op& op =
        classify(c10::Dispatcher::singleton().findSchemaOrThrow(Aten::name, Aten::overload_name));
    const PassiveObserver observer(op, keys);
    if (!observer) return by_fallback(op, keys, Boxed(first, rest...).values);
    const HideHook hidden;
    at::Tensor result = [&] {
      try {
        return Aten::redispatch(keys & kBelow, first, rest...);
      } catch (const std::exception& error) {
        observer.threw(Boxed(first, rest...).values, error);
        throw;
      }
    }();
    if (storage_of(result) == nullptr || storage_of(result) != storage_of(first)) {
      observer.returned(Boxed(first, rest...).values, Boxed(result).values);
    } else if (!result.is_same(first)) {
      tell_of_view(first, result);
    }
    return result;
  }
};

template <class... Aten>
void register_all(torch::Library& aten) {
  const auto name = [](const std::string& op, const std::string& overload) {
    return overload.empty() ? op : op + "." + overload;
  };
  (aten.impl(name(Aten::name, Aten::overload_name).c_str(), TORCH_FN(Kernel<Aten>::call)), ...);
}

}  // namespace

void register_common_ops(torch::Library& aten) {
  using namespace at::_ops;
  register_all<add_Tensor, add_Scalar, addmm, any, bmm, at::_ops::clamp, clamp_Tensor, contiguous,
               div_Tensor, div_Scalar, at::_ops::dropout, embedding, gelu, at::_ops::isinf,
               layer_norm, linear, masked_fill_Scalar, matmul, mean_dim, mul_Tensor, mul_Scalar,
               neg, pow_Tensor_Scalar, relu, reshape, rms_norm, rsqrt, scaled_dot_product_attention,
               sigmoid, silu, softmax_int, sub_Tensor, at::_ops::tanh, to_dtype, type_as,
               where_self, where_Scalar>(aten);
}

}  // namespace halfwatch::detail
