#pragma once

// What the library asks of Python. It asks in the middle of an op, so none of this runs bytecode,
// where a signal's handler would raise an exception that is meant for the program.

#include <halfwatch/modules.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace halfwatch::python {

/// Frames in these folders are not the user's. `local_ops` is the dispatch mode for ops on
/// distributed tensors.
void become_host(std::vector<std::string> library_folders, const pybind11::object& local_ops);

/// Whether it is one of the subclasses that are watched through their local tensors.
bool is_distributed(const pybind11::type& type);

/// For this thread, while it interprets a graph whose nodes know their own lines.
void override_lines(const std::vector<std::string>& lines);

/// UTF-8, with an escape for each lone surrogate.
std::string utf8(const pybind11::handle& text);

/// The parameters and buffers of a torch.nn.Module, as named_parameters() names them.
detail::ModuleTree::Tensors weights_of(const pybind11::handle& model);

}  // namespace halfwatch::python
