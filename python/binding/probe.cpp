#include "probe.h"

#include <c10/util/ScopeExit.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/detail/probe.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include "core/formula.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

constexpr uint32_t kProbeVersion = 1;

/// The state of the kernel that this thread's innermost compiled graph is in.
thread_local void* kernel_state = nullptr;

class Probe {
 public:
  explicit Probe(std::string description) : description_(std::move(description)) {}

  void call(halfwatch_probe_event event, const py::tuple& tensors, const py::tuple& sizes) {
    c10::SmallVector<void*, 8> handles;
    for (const py::handle tensor : tensors) {
      if (!THPVariable_Check(tensor.ptr())) throw py::type_error("a probe takes tensors");
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a handle is never const
      handles.push_back(const_cast<at::Tensor*>(&THPVariable_Unpack(tensor.ptr())));
    }
    c10::SmallVector<double, 8> numbers;
    for (const py::handle size : sizes) numbers.push_back(size.cast<double>());
    const halfwatch_probe_v1 probe{event,          description_.c_str(), &cache_,
                                   &kernel_state,  handles.data(),       std::ssize(handles),
                                   numbers.data(), std::ssize(numbers),  nullptr};
    halfwatch_probe(kProbeVersion, &probe);
  }

 private:
  std::string description_;
  void* cache_ = nullptr;
};

/// Calls a graph with probes, and ends the kernel that an exception leaves.
py::object call_probed(const py::object& graph, const py::args& args) {
  void* const outer = std::exchange(kernel_state, nullptr);
  const auto restore = c10::make_scope_exit([&] {
    halfwatch_probe_v1 probe{};
    probe.event = HALFWATCH_THREW;
    probe.state = &kernel_state;
    halfwatch_probe(kProbeVersion, &probe);
    kernel_state = outer;
  });
  return graph(*args);
}

/// As the dispatcher passes a dtype, a layout or a memory format.
int enum_value(const py::handle& value) {
  PyObject* const object = value.ptr();
  if (THPDtype_Check(object))
    return static_cast<int>(reinterpret_cast<THPDtype*>(object)->scalar_type);
  if (THPLayout_Check(object))
    return static_cast<int>(reinterpret_cast<THPLayout*>(object)->layout);
  if (!THPMemoryFormat_Check(object)) throw py::type_error("not one of torch's enumerations");
  return static_cast<int>(reinterpret_cast<THPMemoryFormat*>(object)->memory_format);
}

}  // namespace

void bind_probe(py::module_& module) {
  py::class_<Probe>(module, "Probe")
      .def(py::init<std::string>())
      .def("before", [](Probe& probe, const py::tuple& tensors,
                        const py::tuple& sizes) { probe.call(HALFWATCH_BEFORE, tensors, sizes); })
      .def("after", [](Probe& probe, const py::tuple& tensors) {
        probe.call(HALFWATCH_AFTER, tensors, py::tuple());
        detail::deliver_findings();
      });
  module.def("call_probed", call_probed);
  module.def("formula_arity", [](std::string_view name) {
    const detail::Function* function = detail::find_function(name);
    return function != nullptr ? function->arity : -1;
  });
  module.def("enum_value", enum_value);
}

}  // namespace halfwatch::python
