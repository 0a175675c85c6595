#pragma once

// What the library asks of Python. It asks in the middle of an op, so none of this runs bytecode,
// where a signal's handler would raise an exception that is meant for the program.

#include <halfwatch/detail/host.h>
#include <halfwatch/modules.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

namespace halfwatch::python {

/// Keeps the garbage collector from running finalizers, which may end a watch whose lock is held.
/// Needs the GIL.
class NoCollection {
 public:
  NoCollection() = default;
  NoCollection(const NoCollection&) = delete;
  NoCollection& operator=(const NoCollection&) = delete;
  ~NoCollection() {
    if (was_on_) PyGC_Enable();
  }

 private:
  bool was_on_ = PyGC_Disable() != 0;
};

/// Frames in those folders are no lines of the user's. `plain_ops` is the dispatch mode that shows
/// the hook what a wrapper subclass runs.
void become_host(std::vector<std::string> hidden_folders, std::vector<std::string> standard_folders,
                 const pybind11::object& plain_ops);

/// Whether the running Python frame is not torch's own.
bool called_by_the_program();

/// For this thread, while it interprets a graph whose nodes know their own lines. Null ends that.
/// Returns what it replaces.
const detail::Host::Lines* override_lines(const detail::Host::Lines* lines);

/// UTF-8, with an escape for each lone surrogate.
std::string utf8(const pybind11::handle& text);

/// The parameters and buffers of a torch.nn.Module, as named_parameters() names them.
detail::ModuleTree::Tensors weights_of(const pybind11::handle& model);

}  // namespace halfwatch::python
