#include "host.h"

#include <c10/util/flat_hash_map.h>
#include <halfwatch/detail/host.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/api/module.h>

#include <unordered_set>

#include "torch_private/dispatch_modes.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

using detail::Frame;

thread_local const detail::Host::Lines* overridden_lines = nullptr;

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

struct Folders {
  std::vector<std::string> hidden;
  std::vector<std::string> standard;  // hidden too, but for the packages that are installed there
};

/// The lines of the code that has been seen, since a GPU's ops each ask for theirs. Needs the GIL.
class CodeLines {
 public:
  explicit CodeLines(Folders folders) : folders_(std::move(folders)) {}

  struct Line {
    std::shared_ptr<const std::string> text;  // null for a frame that is not shown
    bool installed = false;
  };

  /// With `only_own`, no installed library's frame is shown either.
  Line of(const py::object& frame, bool only_own) {
    constexpr size_t kMostCode = 4096;
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const py::object object = stolen(PyFrame_GetCode(raw));
    auto found = code_.find(object.ptr());
    if (found == code_.end()) {
      Code code{object, utf8(reinterpret_cast<PyCodeObject*>(object.ptr())->co_filename)};
      const auto holds = [&](const std::string& folder) { return code.file.starts_with(folder); };
      code.installed = code.file.find("-packages/") != std::string::npos;
      code.shown = !generated(frame) && std::ranges::none_of(folders_.hidden, holds) &&
                   (code.installed || std::ranges::none_of(folders_.standard, holds));
      if (code_.size() == kMostCode) std::exchange(code_, {}).clear();
      found = code_.emplace(object.ptr(), std::move(code)).first;
    }
    Code& code = found->second;
    if (!code.shown || (only_own && code.installed)) return {};
#if PY_VERSION_HEX >= 0x030b0000
    auto& line = code.lines[PyFrame_GetLasti(raw)];
#else
    auto& line = code.lines[PyFrame_GetLineNumber(raw)];
#endif
    if (!line) {
      line = std::make_shared<std::string>(code.file + ":" +
                                           std::to_string(PyFrame_GetLineNumber(raw)));
    }
    return {line, code.installed};
  }

 private:
  struct Code {
    py::object object;  // keeps its address from being used again
    std::string file;
    bool shown = false;
    bool installed = false;
    ska::flat_hash_map<int, std::shared_ptr<const std::string>> lines{};  // by instruction
  };

  Folders folders_;
  ska::flat_hash_map<PyObject*, Code> code_;
};

/// Those in its slots and in its dict.
detail::Tensors tensor_attributes(const py::object& object) {
  detail::Tensors found;
  const auto add = [&](const py::handle& value) {
    if (value && !value.is(object) && THPVariable_Check(value.ptr()))
      found.push_back(THPVariable_Unpack(value.ptr()));
  };
  for (const py::handle type : py::reinterpret_borrow<py::tuple>(Py_TYPE(object.ptr())->tp_mro)) {
    for (const py::handle member : type.attr("__dict__").attr("values")()) {
      if (!Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) continue;
      add(stolen(PyMemberDescr_Type.tp_descr_get(member.ptr(), object.ptr(), type.ptr())));
      PyErr_Clear();  // of a slot that is empty
    }
  }
  const py::object attributes = stolen(PyObject_GenericGetDict(object.ptr(), nullptr));
  if (!attributes) throw py::error_already_set();
  for (const auto& [name, value] : py::dict(attributes)) add(value);
  return found;
}

class Python final : public detail::Host {
 public:
  Python(Folders folders, const py::object& plain_ops)
      : code_lines_(std::move(folders)), plain_ops_(plain_ops.inc_ref().ptr()) {}

  [[nodiscard]] Lines lines() const override {
    if (overridden_lines != nullptr) return *overridden_lines;
    if (!on_python_thread()) return {};
    const py::gil_scoped_acquire_simple gil;
    const py::error_scope pending_error;
    const NoCollection no_collection;
    Lines lines;
    size_t count = 0;
    bool has_own = false;
    py::object frame = stolen(PyThreadState_GetFrame(PyThreadState_Get()));
    while (frame && (count < lines.size() || !has_own)) {
      if (auto [text, installed] = code_lines_.of(frame, /*only_own=*/count == lines.size());
          text) {
        count = std::min(count + 1, lines.size());
        lines[count - 1] = std::move(text);
        has_own |= !installed;
      }
      frame = stolen(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr())));
    }
    return lines;
  }

  [[nodiscard]] detail::Tensors inner_tensors(const at::Tensor& wrapper) const override {
    if (Py_IsInitialized() == 0) return {};
    const py::gil_scoped_acquire gil;
    const NoCollection no_collection;
    const py::object object = stolen(THPVariable_Wrap(wrapper));
    if (!object) throw py::error_already_set();
    return tensor_attributes(object);
  }

  [[nodiscard]] bool called_by_the_program() const {
    const py::object frame = stolen(PyThreadState_GetFrame(PyThreadState_Get()));
    return frame && code_lines_.of(frame, /*only_own=*/false).text;
  }

  bool show_plain_ops(const std::function<void()>& op) const override {
    return Py_IsInitialized() != 0 &&
           detail::with_lowest_dispatch_mode(plain_ops_, getPyInterpreter(), op);
  }

  void unlocked(const std::function<void()>& wait) const override {
    std::optional<py::gil_scoped_release> released;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
    wait();
  }

  /// The signal is put back for Python to handle, since no handler may run under a watch's lock.
  [[nodiscard]] bool interrupted() const override {
    if (!on_python_thread()) return false;
    const py::gil_scoped_acquire gil;
    const NoCollection no_collection;
    if (PyOS_InterruptOccurred() == 0) return false;
    interrupt();
    return true;
  }

  /// A kernel that is written in Python has taken the signal.
  bool raise_again(const std::exception& error) const override {
    const auto* const raised = dynamic_cast<const py::error_already_set*>(&error);
    if (raised == nullptr) return false;
    const py::gil_scoped_acquire gil;
    if (!raised->matches(PyExc_KeyboardInterrupt)) return false;
    interrupt();
    return true;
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
  void interrupt() const {
    const py::object wakeup = set_wakeup_fd_(-1);  // an event loop has been told already
    PyErr_SetInterrupt();
    set_wakeup_fd_(wakeup);
  }

  mutable CodeLines code_lines_;
  PyObject* plain_ops_;
  py::object running_loop_ = py::module_::import("asyncio").attr("_get_running_loop");
  py::object set_wakeup_fd_ = py::module_::import("signal").attr("set_wakeup_fd");
  py::object variable_ = stolen(PyContextVar_New("halfwatch", nullptr));
};

const Python* the_python = nullptr;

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

void become_host(std::vector<std::string> hidden_folders, std::vector<std::string> standard_folders,
                 const py::object& plain_ops) {
  the_python = new Python({std::move(hidden_folders), std::move(standard_folders)}, plain_ops);
  detail::set_host(the_python);
}

bool called_by_the_program() { return the_python->called_by_the_program(); }

const detail::Host::Lines* override_lines(const detail::Host::Lines* lines) {
  return std::exchange(overridden_lines, lines);
}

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
