// Each watch lists its model's modules, and each call of a module looks its path up. In Python,
// those two would cost a small model more than all its ops' statistics.

#include "names.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <halfwatch/detail/host.h>
#include <pybind11/stl.h>

#include <array>

#include "host.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

uintptr_t id_of(const py::handle& object) { return reinterpret_cast<uintptr_t>(object.ptr()); }

/// The paths that named_modules() gives. It keeps no module alive.
class ModulePaths : public std::enable_shared_from_this<ModulePaths> {
 public:
  using List = std::vector<std::shared_ptr<ModulePaths>>;  // guarded by the GIL

  struct Entry {
    std::shared_ptr<detail::Name> name;  // null for a root
    uint64_t listing = 0;
  };

  /// Returns the root's modules, and those among them that Module.compile() has been called on.
  py::tuple add(const py::handle& root, const py::handle& stock_method) {
    Listing listing{++listings_, stock_method};
    if (!walk(root, listing)) {
      for (const py::handle module : listing.modules) forget(id_of(module));
      listing = {++listings_, stock_method};
      for (const py::handle item : root.attr("named_modules")()) {
        const auto [path, module] = item.cast<std::pair<py::str, py::object>>();
        enter(module, utf8(path), listing);
      }
    }
    return py::make_tuple(listing.modules, listing.compiled);
  }

  void forget(uintptr_t id) { entries_.erase(id); }

  /// From now on they name this thread's calls, unless paths that were opened earlier do. False if
  /// they do already.
  bool open() {
    List& list = *this_threads();
    if (closed_ || std::ranges::count(list, shared_from_this()) > 0) return false;
    std::erase_if(opened_in_, [](const auto& other) { return other.expired(); });
    opened_in_.push_back(this_threads());
    list.push_back(shared_from_this());
    return true;
  }

  /// On this thread alone.
  void leave() {
    std::erase(*this_threads(), shared_from_this());
    std::erase_if(opened_in_, [](const auto& list) { return list.lock() == this_threads(); });
  }

  /// On all threads, for good.
  void close() {
    closed_ = true;
    for (const auto& opened : std::exchange(opened_in_, {})) {
      if (const auto list = opened.lock()) std::erase(*list, shared_from_this());
    }
  }

  static const std::shared_ptr<List>& this_threads() {
    thread_local const auto list = std::make_shared<List>();
    return list;
  }

  [[nodiscard]] const Entry* find(const py::handle& module) const {
    const auto found = entries_.find(id_of(module));
    return found != entries_.end() ? &found->second : nullptr;
  }

  bool discovers = false;  // any module that is called is to be added
  bool called = false;     // one of the modules has been, where these were open

 private:
  struct Listing {
    uint64_t number;
    py::handle stock_method;  // torch.nn.Module.named_modules
    std::string path{};
    py::list modules{};
    py::list compiled{};
  };

  static py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

  static py::handle own_attribute(const py::handle& module, const py::handle& name) {
    const auto attributes =
        py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module.ptr(), nullptr));
    if (!attributes) throw py::error_already_set();
    return PyDict_GetItem(attributes.ptr(), name.ptr());
  }

  /// False for a module that the listing has met before.
  bool enter(const py::handle& module, const std::string& path, Listing& listing) {
    static const py::handle compiled_call = interned("_compiled_call_impl");
    Entry& entry = entries_[id_of(module)];
    if (entry.listing == listing.number) return false;
    entry = {path.empty() ? nullptr : detail::module_name(path), listing.number};
    listing.modules.append(module);
    const py::handle compiled = own_attribute(module, compiled_call);
    if (compiled && !compiled.is_none()) listing.compiled.append(module);
    return true;
  }

  /// False at a module that lists its parts in a way of its own, as a ScriptModule does.
  bool walk(const py::handle& module, Listing& listing) {
    static const py::handle method = interned("named_modules");
    static const py::handle modules = interned("_modules");
    std::string& path = listing.path;
    const py::handle children = own_attribute(module, modules);
    if (!children || !PyDict_CheckExact(children.ptr()) ||
        !py::getattr(py::type::handle_of(module), method).is(listing.stock_method)) {
      return false;
    }
    if (!enter(module, path, listing)) return true;
    const size_t length = path.size();
    for (const auto& [name, child] : py::reinterpret_borrow<py::dict>(children)) {
      if (child.is_none()) continue;
      path.append(length > 0 ? "." : "").append(utf8(name));
      if (!walk(child, listing)) return false;
      path.resize(length);
    }
    return true;
  }

  ska::flat_hash_map<uintptr_t, Entry> entries_{256};
  uint64_t listings_ = 0;
  std::vector<std::weak_ptr<List>> opened_in_;
  bool closed_ = false;
};

/// Null if the call has raised.
PyObject* call_in(const std::shared_ptr<detail::Frame>& frame, const py::handle& fn,
                  const py::handle& args, const py::handle& kwargs) {
  const auto leave = c10::make_scope_exit([&] { detail::leave(frame); });
  return PyObject_Call(fn.ptr(), args.ptr(), kwargs.ptr());
}

py::object or_raise(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

/// Where in its model a node of a graph is.
class Place {
 public:
  Place(const py::str& scope, const std::vector<std::string>& lines, const py::str& onnx_op)
      : name_(py::len(onnx_op) == 0 ? detail::module_name(utf8(scope))
                                    : detail::node_name(utf8(scope), utf8(onnx_op))) {
    for (size_t i = 0; i < std::min(lines.size(), lines_.size()); ++i)
      lines_[i] = std::make_shared<std::string>(lines[i]);
  }

  [[nodiscard]] py::object call(const py::object& fn, const py::args& args) const {
    const auto* const outer = override_lines(&lines_);
    const auto restore = c10::make_scope_exit([&] { override_lines(outer); });
    return or_raise(call_in(detail::enter_module(name_), fn, args, nullptr));
  }

 private:
  std::shared_ptr<detail::Name> name_;
  detail::Host::Lines lines_;
};

/// Not bound by pybind11, whose way in takes longer than all the rest. It trusts its one caller for
/// the types of its arguments, which _C.pyi gives.
PyObject* call_module(PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "call_module takes 5 arguments");
  const auto [module, fn, args, kwargs, unknown] =
      std::array<py::handle, 5>{given[0], given[1], given[2], given[3], given[4]};
  try {
    const ModulePaths::Entry* entry = nullptr;
    for (const auto& paths : *ModulePaths::this_threads()) {
      if (entry != nullptr && paths->called) continue;
      const ModulePaths::Entry* const found = paths->find(module);
      paths->called |= found != nullptr;
      if (entry == nullptr) entry = found;
    }
    if (entry != nullptr && entry->name)
      return call_in(detail::enter_module(entry->name), fn, args, kwargs);
    if (entry == nullptr) unknown(module, args, kwargs);
    return PyObject_Call(fn.ptr(), args.ptr(), kwargs.ptr());
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace

void bind_names(py::module_& module) {
  py::class_<ModulePaths, std::shared_ptr<ModulePaths>>(module, "ModulePaths")
      .def(py::init<>())
      .def_readwrite("discovers", &ModulePaths::discovers)
      .def_readonly("called", &ModulePaths::called)
      .def_static("opened", [] { return *ModulePaths::this_threads(); })
      .def("open", &ModulePaths::open)
      .def("leave", &ModulePaths::leave)
      .def("close", &ModulePaths::close)
      .def("add", &ModulePaths::add)
      .def("forget", &ModulePaths::forget)
      .def("__contains__", [](const ModulePaths& paths, const py::handle& part) {
        return paths.find(part) != nullptr;
      });
  static std::array<PyMethodDef, 2> functions{
      {{"call_module", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_module)),
        METH_FASTCALL, nullptr}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw py::error_already_set();
  py::class_<Place>(module, "Place")
      .def(py::init<const py::str&, const std::vector<std::string>&, const py::str&>())
      .def("call", &Place::call);
  module.def("call_unheard",
             [](const py::object& fn, const py::tuple& args, const py::dict& kwargs) {
               return or_raise(call_in(detail::enter_unheard(), fn, args, kwargs));
             });
}

}  // namespace halfwatch::python
