// LibTorch's CUDA kernels. Each is the CPU's, run at once on the memory behind the device's, and is
// queued as a use of that memory, so that work in the wrong order shows.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

#include "machine.h"
#include "torch_device.h"
#include "torch_differences.h"
#include "torch_private/no_hook.h"
#include "trace/step.h"

namespace emulated {
namespace {

using halfwatch::detail::NoHookGuard;
using halfwatch::detail::over;
using halfwatch::detail::with_tensors;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kCuda(c10::DispatchKey::CUDA);

std::atomic<int64_t> copied_to_host{0};

size_t bytes_spanned(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

Access access_to(const at::Tensor& tensor, bool writes) {
  return {tensor.const_data_ptr(), bytes_spanned(tensor), writes};
}

void queue(const at::Tensor& tensor, bool writes, std::function<void()> work = {}) {
  const c10::DeviceGuard on(tensor.device());
  check(launch("copy", c10::cuda::getCurrentCUDAStream(), {{access_to(tensor, writes)}},
               std::move(work)));
}

void wait_for(const at::Tensor& tensor) {
  c10::cuda::getCurrentCUDAStream(tensor.device().index()).synchronize();
}

/// A CPU tensor over the memory behind this one.
at::Tensor behind(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const c10::Storage memory({}, tensor.storage().nbytes(),
                            {backing(tensor.storage().data()), at::kCPU}, c10::GetCPUAllocator(),
                            /*resizable=*/true);
  const at::Tensor alias =
      over(memory, tensor.scalar_type(), tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(shape, strides, &device_allocator(), kCuda,
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(shape, &device_allocator(), kCuda, c10::dtype_or_default(dtype),
                                   format);
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): as its schema has it
const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef shape,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() == shape) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  const c10::Storage& memory = self.storage();
  const size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
  if (bytes <= memory.nbytes()) return self;
  const c10::DeviceGuard on(self.device());
  c10::DataPtr larger = device_allocator().allocate(bytes);
  if (memory.nbytes() > 0)
    device_allocator().copy_data(larger.get(), memory.data(), memory.nbytes());
  memory.set_data_ptr_noswap(std::move(larger));
  memory.set_nbytes(bytes);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const NoHookGuard no_hook;
  if (to.is_cpu()) copied_to_host += static_cast<int64_t>(from.nbytes());
  if (to.is_cpu() && non_blocking && is_pinned(to.const_data_ptr()) && to.is_contiguous()) {
    const at::Tensor sent = at::empty_like(to).copy_(behind(from));
    queue(from, /*writes=*/false, [sent, target = to.data_ptr()] {
      std::memcpy(target, sent.const_data_ptr(), sent.nbytes());
    });
    return to;
  }
  if (from.is_cuda()) queue(from, /*writes=*/false);
  if (to.is_cuda()) queue(to, /*writes=*/true);
  if (to.device() != from.device() && !(non_blocking && from.is_cpu()))
    wait_for(from.is_cuda() ? from : to);
  behind(to).copy_(behind(from));
  return to;
}

/// One call of a CPU kernel in a CUDA kernel's place.
class OnTheCpu {
 public:
  OnTheCpu(const c10::OperatorHandle& op, Stack& stack) : op_(op), stack_(stack) {}

  void run() {
    const auto& parameters = op_.schema().arguments();
    Stack args = torch::jit::pop(stack_, parameters.size());
    for (size_t i = 0; i < args.size(); ++i) {
      const bool written =
          parameters[i].alias_info() != nullptr && parameters[i].alias_info()->isWrite();
      const bool index = parameters[i].name() == "indices";
      if (args[i].isDevice()) device_ = std::exchange(args[i], at::Device(at::kCPU)).toDevice();
      args[i] = with_tensors(
          args[i], [&](const at::Tensor& tensor, size_t) { return pass(tensor, written, index); });
    }
    const c10::OptionalDeviceGuard on(device_);
    const bool passed = run_kernel(op_, args);
    for (const Operand& operand : operands_) write_back(operand);
    for (const c10::IValue& result : args) {
      stack_.push_back(
          with_tensors(result, [&](const at::Tensor& tensor, size_t) { return returned(tensor); }));
    }
    check(launch("kernel", c10::cuda::getCurrentCUDAStream(), accesses_));
    if (!passed) fail_assert();
    if (std::ranges::any_of(args, &c10::IValue::isScalar)) wait_for(operands_.at(0).given);
  }

 private:
  struct Operand {
    at::Tensor given;
    at::Tensor passed;
    bool written;
  };

  at::Tensor pass(const at::Tensor& tensor, bool written, bool index) {
    if (tensor.is_cpu() && (tensor.dim() == 0 || index)) return tensor;
    if (!device_) device_ = tensor.device();
    TORCH_CHECK(tensor.is_cuda() && tensor.device() == *device_,
                "Expected all tensors to be on the same device");
    if (!written) accesses_.push_back(access_to(tensor, /*writes=*/false));
    return operands_.emplace_back(tensor, behind(tensor), written).passed;
  }

  /// The kernel may have resized an `out`.
  void write_back(const Operand& operand) {
    if (!operand.written) return;
    if (operand.passed.sizes() != operand.given.sizes()) {
      const at::Tensor values = operand.passed.clone();
      behind(operand.given.resize_(values.sizes())).copy_(values);
    }
    accesses_.push_back(access_to(operand.given, /*writes=*/true));
  }

  at::Tensor returned(const at::Tensor& tensor) {
    for (const Operand& operand : operands_) {
      if (operand.passed.is_same(tensor)) return operand.given;
    }
    at::Tensor there =
        empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, device_, {});
    accesses_.push_back(access_to(there, /*writes=*/true));
    if (there.numel() > 0)
      std::memcpy(backing(there.data_ptr()), tensor.const_data_ptr(), bytes_spanned(tensor));
    return there;
  }

  const c10::OperatorHandle& op_;
  Stack& stack_;
  std::optional<at::Device> device_;
  std::vector<Operand> operands_;
  std::vector<Access> accesses_;
};

void computes(const c10::OperatorHandle& op, Stack* stack) {
  const NoHookGuard no_hook;
  OnTheCpu(op, *stack).run();
}

/// The CPU's kernel for a view reads no memory.
void views(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("copy_", &copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
        !(op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || only_on_cuda(name.name))) {
      continue;
    }
    const auto& results = op->schema().returns();
    const c10::AliasInfo* alias = results.empty() ? nullptr : results[0].alias_info();
    const bool view = (alias != nullptr && !alias->isWrite()) || name.name == "aten::set_";
    library.impl(c10::toString(name).c_str(),
                 view ? torch::CppFunction::makeFromBoxedFunction<&views>()
                      : torch::CppFunction::makeFromBoxedFunction<&computes>());
  }
}

}  // namespace

int64_t bytes_to_host() { return copied_to_host; }

}  // namespace emulated
