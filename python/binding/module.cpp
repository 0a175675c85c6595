// The guards and functions behind the Python package. No rule lives here.

#include <ATen/core/class_type.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/halfwatch.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "results.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

using detail::Computation;

/// Folders whose frames are not the user's.
std::vector<std::string>& library_folders() {
  static std::vector<std::string> folders;
  return folders;
}

/// Set while a graph is interpreted, whose nodes know their own lines.
thread_local std::string source_override;

std::string python_source() {
  if (!source_override.empty()) return source_override;
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_error;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    const char* const name =
        PyUnicode_AsUTF8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    const std::string_view file = name != nullptr ? name : "?";
    if (std::ranges::none_of(library_folders(),
                             [&](const std::string& folder) { return file.starts_with(folder); })) {
      return std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(raw));
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return {};
}

void without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  wait();
}

/// A C++ guard that Python ends by a call, not by garbage collection.
template <class Guard>
struct Held {
  template <class... Args>
  explicit Held(const Args&... args) : guard(std::in_place, args...) {}
  std::optional<Guard> guard;
};

template <class Guard>
py::class_<Held<Guard>> bind_guard(py::module_& module, const char* name) {
  return py::class_<Held<Guard>>(module, name).def("close", [](Held<Guard>& held) {
    held.guard.reset();
  });
}

class InModule {
 public:
  explicit InModule(std::string path)
      : frame_(detail::enter_module(detail::module_name(std::move(path)))) {}
  InModule(const InModule&) = delete;
  InModule& operator=(const InModule&) = delete;
  ~InModule() { detail::leave(frame_); }

 private:
  std::shared_ptr<detail::Frame> frame_;
};

/// A message may quote a path that is not UTF-8, which pybind11's own translation cannot decode.
void bind_error(py::module_& module) {
  static const py::handle type =
      py::exception<Error>(module, "Error", PyExc_RuntimeError).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      const py::object text = py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
      PyErr_SetObject(type.ptr(), text.ptr());
    }
  });
}

void bind_options(py::module_& module) {
  using Tree = detail::ModuleTree;
  py::class_<Modules>(module, "Modules")
      .def(py::init<>())
      .def(py::init([](decltype(Tree::modules) scripted, std::function<Tree::Tensors()> tensors,
                       c10::ClassTypePtr script_class) {
        const auto naming = scripted.empty() ? Tree::Naming::by_host : Tree::Naming::by_torchscript;
        return Modules(
            Tree{naming, std::move(scripted), std::move(tensors), std::move(script_class)});
      }));
  py::class_<Options>(module, "Options")
      .def(py::init<>())
      .def_readwrite("model", &Options::model)
      .def_readwrite("callback", &Options::callback)
      .def_readwrite("include", &Options::include)
      .def_readwrite("exclude", &Options::exclude)
      .def_readwrite("allow", &Options::allow)
      .def_readwrite("strict", &Options::strict)
      .def_readwrite("allow_unobserved", &Options::allow_unobserved)
      .def_readwrite("nested", &Options::nested)
      .def_readwrite("synchronous", &Options::synchronous)
      .def_readwrite("poison_empty", &Options::poison_empty)
      .def_readwrite("near_miss_bits", &Options::near_miss_bits)
      .def_readwrite("replay_bytes", &Options::replay_bytes)
      .def_readwrite("max_ops", &Options::max_ops)
      .def_readwrite("max_findings", &Options::max_findings)
      .def_readwrite("max_sites", &Options::max_sites)
      .def_readwrite("capture_dir", &Options::capture_dir)
      .def_readwrite("capture_bytes", &Options::capture_bytes)
      .def_readwrite("label", &Options::label)
      .def_readwrite("rank", &Options::rank);
}

void bind_watching(py::module_& module) {
  py::class_<Watch>(module, "Watch")
      .def(py::init<Options>())
      .def("record", py::overload_cast<std::string_view, const at::Tensor&>(&Watch::record))
      .def("name_modules", &Watch::name_modules)
      .def("unobserved", &Watch::unobserved)
      .def("mark_results", detail::mark_results)
      .def("finish", &Watch::finish);
  bind_guard<Scope>(module, "Scope").def(py::init<std::string>());
  bind_guard<Attach>(module, "Attach").def(py::init<const Watch&>());
  bind_guard<Apply>(module, "Apply")
      .def(py::init<const Plan&, const Modules&>())
      .def("unmatched", [](Held<Apply>& held) { return held.guard.value().unmatched(); });

  module.def("call_in_module", [](std::string path, const py::object& fn, const py::tuple& args,
                                  const py::dict& kwargs) {
    const InModule scope(std::move(path));
    auto result =
        py::reinterpret_steal<py::object>(PyObject_Call(fn.ptr(), args.ptr(), kwargs.ptr()));
    if (!result) throw py::error_already_set();
    return result;
  });
  module.def("set_source", [](std::string source) { source_override = std::move(source); });
  module.def("set_host", [](std::vector<std::string> folders) {
    library_folders() = std::move(folders);
    detail::set_host({python_source, without_gil});
  });
  module.def("hook_key", detail::hook_key);
  module.def("declare_unobserved", detail::declare_unobserved);
  module.def("delay_scans", detail::delay_scans);
  module.def("use_shortcuts", detail::use_shortcuts);
  module.def("last_report", last_report);
  module.def("set_last_report", detail::set_last_report);
  module.def("stats", py::overload_cast<const at::Tensor&>(stats), py::arg("tensor"));
}

void bind_remedies(py::module_& module) {
  module.def("forecast", detail::forecast);
  module.def("compare", detail::compare);
  module.def("repeat", detail::repeat);
  module.def("find_plan", [](const Computation& fn, Options options, double tolerance,
                             std::function<void(std::string_view)> progress) {
    return detail::find_plan(fn, {std::move(options), tolerance, std::move(progress)});
  });
}

}  // namespace
}  // namespace halfwatch::python

PYBIND11_MODULE(_C, module) {
  halfwatch::python::bind_error(module);
  halfwatch::python::bind_results(module);
  halfwatch::python::bind_options(module);
  halfwatch::python::bind_watching(module);
  halfwatch::python::bind_remedies(module);
}
