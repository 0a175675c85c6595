// The guards and functions behind the Python package. No rule lives here.

#include <ATen/core/class_type.h>
#include <c10/core/SafePyObject.h>
#include <halfwatch/detail/claims.h>
#include <halfwatch/detail/forecast.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/halfwatch.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/utils/pybind.h>

#include "cli/flags.h"
#include "core/option_table.h"
#include "documented.h"
#include "host.h"
#include "host_reads.h"
#include "inputs/arrays.h"
#include "inputs/dtypes.h"
#include "inputs/made_up.h"
#include "names.h"
#include "probe.h"
#include "repair.h"
#include "results.h"
#include "sampler.h"
#include "signals.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

using detail::Computation;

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

/// A message may quote a path that is not UTF-8, which pybind11's own translation cannot decode.
void bind_error(py::module_& module) {
  static const py::handle type =
      py::exception<Error>(module, "Error", PyExc_RuntimeError).release();
  type.doc() = docstring("Error");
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
      .def(py::init([](decltype(Tree::modules) scripted, const py::object& model,
                       c10::ClassTypePtr script_class) {
        const auto naming = scripted.empty() ? Tree::Naming::by_host : Tree::Naming::by_torchscript;
        // It takes the GIL wherever it is destroyed.
        const auto held =
            std::make_shared<c10::SafePyObject>(model.inc_ref().ptr(), getPyInterpreter());
        const auto list = [held] {
          const py::gil_scoped_acquire gil;
          const NoCollection no_collection;
          return weights_of(held->ptr(getPyInterpreter()));
        };
        return Modules(Tree{naming, std::move(scripted), list, std::move(script_class)});
      }));
  py::class_<Options> options(module, "Options");
  options.def(py::init<>())
      .def_readwrite("model", &Options::model)
      .def_readwrite("callback", &Options::callback);
  py::list table;
  detail::for_each_option([&](const char* name, auto member, const char* what, const char* help) {
    options.def_readwrite(name, member);
    table.append(py::make_tuple(name, what, help));
  });
  module.attr("OPTIONS") = table;
  py::list flags;
  for (const auto& [names, placeholder, help] : cli::kFlags)
    flags.append(py::make_tuple(names, placeholder, help));
  module.attr("FLAGS") = flags;
}

/// A frame that is left at this one's end.
struct Entered {
  explicit Entered(std::shared_ptr<detail::Frame> frame) : frame(std::move(frame)) {}
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() { detail::leave(frame); }

  std::shared_ptr<detail::Frame> frame;
};

struct Handed {
  std::shared_ptr<detail::Frame> frame;
};

void bind_watching(py::module_& module) {
  py::class_<Watch>(module, "Watch")
      .def(py::init<Options>())
      .def("record", py::overload_cast<std::string_view, const at::Tensor&>(&Watch::record))
      .def("hears_this_thread", detail::hears_this_thread)
      .def("has_written", detail::has_written)
      .def("forget", detail::forget)
      .def("cut_short", detail::cut_short)
      .def("set_step", detail::set_step)
      .def("begin_update", detail::begin_update)
      .def("end_update", detail::end_update)
      .def("name_modules", &Watch::name_modules)
      .def("unobserved", &Watch::unobserved)
      .def("mark_results",
           [](Watch& watch, const detail::Tensors& results) {
             detail::mark_results(watch, {results});
           })
      .def("finish", &Watch::finish);
  bind_guard<Scope>(module, "Scope").def(py::init<std::string>());
  bind_guard<Attach>(module, "Attach").def(py::init<const Watch&>());
  bind_guard<Apply>(module, "Apply")
      .def(py::init<const Plan&, const Modules&>())
      .def("unmatched", [](Held<Apply>& held) { return held.guard.value().unmatched(); });

  bind_guard<Entered>(module, "Entered");
  module.def("enter_apart", [] { return std::make_unique<Held<Entered>>(detail::enter_apart()); });
  py::class_<Handed>(module, "Handed")
      .def("is_open", [](const Handed& handed) { return detail::is_open(*handed.frame); })
      .def("is_new_here", [](const Handed& handed) { return detail::is_new_here(*handed.frame); })
      .def("take_over", [](const Handed& handed) {
        return std::make_unique<Held<Entered>>(detail::take_over(*handed.frame));
      });
  module.def("hand_over", [] {
    auto frame = detail::hand_over();
    return frame ? std::optional(Handed{std::move(frame)}) : std::nullopt;
  });
  module.def("ops_on_this_thread", detail::ops_on_this_thread);
  module.def("declare_warning", detail::declare_warning);
  module.def("become_host", become_host);
  module.def("before_resize", detail::before_resize);
  module.def("hook_key", detail::hook_key);
  module.def("hook_active", detail::hook_active);
  module.def("check_hook", detail::check_hook);
  module.def("declare_unobserved", detail::declare_unobserved);
  module.def("delay_scans", detail::delay_scans);
  module.def("always_dense", detail::always_dense);
  module.def("use_shortcuts", detail::use_shortcuts);
  module.def("claims", detail::claims);
  module.def("last_report", last_report, docstring("last_report"));
  module.def("set_last_report", detail::set_last_report);
  module.def("stats", py::overload_cast<const at::Tensor&>(stats), py::arg("tensor"),
             docstring("stats"));
}

void bind_remedies(py::module_& module) {
  module.def("simulate",
             [](const Computation& fn, at::ScalarType target, Options options, bool narrow_casts) {
               return detail::simulate(fn, target, std::move(options),
                                       narrow_casts ? Casts::narrowed : Casts::kept);
             });
  module.def("with_real_run", detail::with_real_run);
  module.def("wants_one_dtype", detail::wants_one_dtype);
  module.def("loses_small_values", detail::loses_small_values);
  module.def("compare", detail::compare);
  module.def("repeat", detail::repeat);
  module.def("find_plan", [](const Computation& fn, Options options, double tolerance,
                             std::function<void(std::string_view)> progress) {
    return detail::find_plan(fn, {std::move(options), tolerance, std::move(progress)});
  });
}

/// Of read_arrays.
py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  py::list items;
  if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) items.append(item.toTensor());
    return py::tuple(items);
  }
  for (const auto& item : value.toGenericDict())
    items.append(py::make_tuple(item.key().toStringRef(), item.value().toTensor()));
  return py::dict(items);
}

void bind_inputs(py::module_& module) {
  module.def("dtype_named", inputs::dtype_named);
  module.def("made_up", [](const std::string& text) { return inputs::made_up(text); });
  module.def("read_arrays", [](const std::filesystem::path& file) {
    const auto arrays = inputs::read_arrays(file);
    return arrays ? to_python(*arrays) : py::none();
  });
}

}  // namespace
}  // namespace halfwatch::python

PYBIND11_MODULE(_C, module) {
  halfwatch::python::bind_error(module);
  halfwatch::python::bind_results(module);
  halfwatch::python::bind_options(module);
  halfwatch::python::bind_watching(module);
  halfwatch::python::bind_sampler(module);
  halfwatch::python::bind_host_reads(module);
  halfwatch::python::bind_signals(module);
  halfwatch::python::bind_names(module);
  halfwatch::python::bind_remedies(module);
  halfwatch::python::bind_repair(module);
  halfwatch::python::bind_inputs(module);
  halfwatch::python::bind_probe(module);
}
