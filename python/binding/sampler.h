#pragma once

#include <pybind11/pybind11.h>

namespace halfwatch::python {

void bind_sampler(pybind11::module_& module);

}  // namespace halfwatch::python
