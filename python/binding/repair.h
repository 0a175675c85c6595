#pragma once

#include <pybind11/pybind11.h>

namespace halfwatch::python {

/// repair for TorchScript, and the parts from which the package makes it for exported programs.
void bind_repair(pybind11::module_& module);

}  // namespace halfwatch::python
