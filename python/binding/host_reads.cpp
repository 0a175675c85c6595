// data_ptr() and DLPack take values out of a tensor without any op. Their Python objects must stay
// the same, since subclasses and compilers keep tables of them, so the C function in each is
// changed.

#include "host_reads.h"

#include <halfwatch/detail/host.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>

#include "host.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

struct Redirect {
  PyMethodDef* method = nullptr;
  PyCFunction original = nullptr;
};
std::array<Redirect, 3> redirects;  // data_ptr, and then those of DLPack

/// False if a reaction to a finding has raised.
bool announce_read(PyObject* tensor) {
  try {
    if (THPVariable_Check(tensor)) detail::taken_out(THPVariable_Unpack(tensor));
    return true;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return false;
}

PyObject* data_ptr(PyObject* self, PyObject* unused) {
  // torch's own code compares addresses, and reads nothing.
  if (detail::hook_active() && called_by_the_program() && !announce_read(self)) return nullptr;
  return redirects[0].original(self, unused);
}

template <size_t kPlace>
PyObject* to_dlpack(PyObject* module, PyObject* args, PyObject* keywords) {
  if (PyTuple_GET_SIZE(args) > 0 && !announce_read(PyTuple_GET_ITEM(args, 0))) return nullptr;
  const auto original = reinterpret_cast<void (*)()>(redirects[kPlace].original);
  return reinterpret_cast<PyCFunctionWithKeywords>(original)(module, args, keywords);
}

void find_host_reads(const py::handle& address, const py::handle& plain,
                     const py::handle& versioned) {
  const auto of_function = [](const py::handle& function) {
    return PyCFunction_Check(function.ptr())
               ? reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml
               : nullptr;
  };
  const std::array methods{Py_IS_TYPE(address.ptr(), &PyMethodDescr_Type)
                               ? reinterpret_cast<PyMethodDescrObject*>(address.ptr())->d_method
                               : nullptr,
                           of_function(plain), of_function(versioned)};
  for (size_t i = 0; i < methods.size(); ++i) {
    if (methods[i] == nullptr ||
        methods[i]->ml_flags != (i == 0 ? METH_NOARGS : METH_VARARGS | METH_KEYWORDS))
      throw Error("this torch has changed data_ptr or to_dlpack, and needs a newer halfwatch");
    if (redirects[i].method == nullptr) redirects[i] = {methods[i], methods[i]->ml_meth};
  }
}

void watch_host_reads(bool watched) {
  const auto plain = [](PyCFunctionWithKeywords function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  };
  const std::array<PyCFunction, 3> ours{data_ptr, plain(to_dlpack<1>), plain(to_dlpack<2>)};
  for (size_t i = 0; i < ours.size(); ++i)
    redirects[i].method->ml_meth = watched ? ours[i] : redirects[i].original;
}

}  // namespace

void bind_host_reads(py::module_& module) {
  module.def("find_host_reads", find_host_reads);
  module.def("taken_out", [](const py::handle& tensor) {
    if (!announce_read(tensor.ptr())) throw py::error_already_set();
  });
  module.def("watch_host_reads", watch_host_reads);
}

}  // namespace halfwatch::python
