#pragma once

#include <pybind11/pybind11.h>

namespace halfwatch::python {

/// The probes of the Python code that torch.compile generates.
void bind_probe(pybind11::module_& module);

}  // namespace halfwatch::python
