#include "host.h"

#include <halfwatch/detail/host.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/module.h>

#include <unordered_set>

namespace py = pybind11;

namespace halfwatch::python {
namespace {

using detail::Frame;

thread_local std::vector<std::string> overridden_lines;

template <class T>
py::object stolen(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

bool on_python_thread() {
  return Py_IsInitialized() != 0 && PyGILState_GetThisThreadState() != nullptr;
}

/// Inductor's code lies in its cache folder, wherever that is.
bool generated(const py::object& frame) {
  PyObject* name = PyDict_GetItemString(frame.attr("f_globals").ptr(), "__name__");
  return name != nullptr && PyUnicode_Check(name) && utf8(name).starts_with("torch._inductor.");
}

class Python final : public detail::Host {
 public:
  explicit Python(std::vector<std::string> library_folders)
      : library_folders_(std::move(library_folders)) {}

  [[nodiscard]] std::vector<std::string> lines(size_t most) const override {
    if (!overridden_lines.empty() || !on_python_thread()) return overridden_lines;
    const py::gil_scoped_acquire gil;
    const py::error_scope pending_error;
    std::vector<std::string> lines;
    py::object frame = stolen(PyThreadState_GetFrame(PyThreadState_Get()));
    while (frame && lines.size() < most) {
      auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      const py::object code = stolen(PyFrame_GetCode(raw));
      const std::string file = utf8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
      if (std::ranges::none_of(
              library_folders_,
              [&](const std::string& folder) { return file.starts_with(folder); }) &&
          !generated(frame))
        lines.push_back(file + ":" + std::to_string(PyFrame_GetLineNumber(raw)));
      frame = stolen(PyFrame_GetBack(raw));
    }
    return lines;
  }

  void unlocked(const std::function<void()>& wait) const override {
    std::optional<py::gil_scoped_release> released;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
    wait();
  }

  [[nodiscard]] bool in_task() const override {
    if (!on_python_thread()) return false;
    const py::gil_scoped_acquire gil;
    return !running_loop_().is_none();
  }

  [[nodiscard]] std::shared_ptr<Frame> task_frame() const override {
    if (!on_python_thread()) return nullptr;
    const py::gil_scoped_acquire gil;
    const py::error_scope pending_error;
    PyObject* value = nullptr;
    if (PyContextVar_Get(variable_.ptr(), nullptr, &value) != 0 || value == nullptr) return nullptr;
    return py::reinterpret_steal<py::capsule>(value).get_pointer<std::weak_ptr<Frame>>()->lock();
  }

  void set_task_frame(const std::shared_ptr<Frame>& frame) const override {
    if (!on_python_thread()) return;
    const py::gil_scoped_acquire gil;
    const py::error_scope pending_error;
    const py::capsule value(new std::weak_ptr(frame),
                            [](void* weak) { delete static_cast<std::weak_ptr<Frame>*>(weak); });
    stolen(PyContextVar_Set(variable_.ptr(), value.ptr()));
  }

 private:
  std::vector<std::string> library_folders_;
  py::object running_loop_ = py::module_::import("asyncio").attr("_get_running_loop");
  py::object variable_ = stolen(PyContextVar_New("halfwatch", nullptr));
};

class Weights {
 public:
  void add_module(const py::handle& module, const std::string& prefix) {
    if (module.is_none() || !seen_.insert(module.ptr()).second) return;
    const py::object attributes = stolen(PyObject_GenericGetDict(module.ptr(), nullptr));
    if (!attributes) throw py::error_already_set();
    const py::handle scripted = PyDict_GetItemString(attributes.ptr(), "_c");
    if (scripted && py::isinstance<torch::jit::Module>(scripted)) {
      const auto& script = scripted.cast<const torch::jit::Module&>();
      for (const auto& item : script.named_parameters())
        found.emplace_back(prefix + item.name, item.value);
      for (const auto& item : script.named_buffers())
        found.emplace_back(prefix + item.name, item.value);
      return;
    }
    for (const char* kind : {"_parameters", "_buffers"}) {
      for (const auto& [name, tensor] : dict_in(attributes, kind)) {
        if (THPVariable_Check(tensor.ptr()) && seen_.insert(tensor.ptr()).second)
          found.emplace_back(prefix + utf8(name), THPVariable_Unpack(tensor.ptr()));
      }
    }
    for (const auto& [name, child] : dict_in(attributes, "_modules"))
      add_module(child, prefix + utf8(name) + ".");
  }

  detail::ModuleTree::Tensors found;

 private:
  static py::dict dict_in(const py::object& attributes, const char* key) {
    PyObject* value = PyDict_GetItemString(attributes.ptr(), key);
    return value != nullptr && PyDict_Check(value) ? py::reinterpret_borrow<py::dict>(value)
                                                   : py::dict();
  }

  std::unordered_set<PyObject*> seen_;
};

}  // namespace

void become_host(std::vector<std::string> library_folders) {
  detail::set_host(new Python(std::move(library_folders)));
}

void override_lines(std::vector<std::string> lines) { overridden_lines = std::move(lines); }

std::string utf8(const py::handle& text) {
  const py::object bytes =
      stolen(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) throw py::error_already_set();
  return bytes.cast<std::string>();
}

detail::ModuleTree::Tensors weights_of(const py::handle& model) {
  Weights weights;
  weights.add_module(model, "");
  return std::move(weights.found);
}

}  // namespace halfwatch::python
