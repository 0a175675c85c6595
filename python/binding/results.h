#pragma once

#include <pybind11/pybind11.h>

namespace halfwatch::python {

/// Reports, plans and their parts.
void bind_results(pybind11::module_& module);

}  // namespace halfwatch::python
