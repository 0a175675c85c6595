#pragma once

#include <pybind11/pybind11.h>

namespace halfwatch::python {

/// ModulePaths, and the functions that make a call under a module's name.
void bind_names(pybind11::module_& module);

}  // namespace halfwatch::python
