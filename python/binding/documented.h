#pragma once

// The public names get their docstrings from _C.pyi, which editors and the manual read too.

#include <pybind11/pybind11.h>

#include <map>
#include <string>

namespace halfwatch::python {

/// Of a name such as "Report.ok"; empty if the stub has none.
inline const char* docstring(const std::string& name) {
  static const std::map<std::string, const char*> all = {
#include "docstrings.inc"
  };
  const auto found = all.find(name);
  return found != all.end() ? found->second : "";
}

/// A pybind11::class_ that looks up the docstring of each member.
template <class T>
class Documented {
 public:
  Documented(pybind11::handle scope, const char* name)
      : class_(scope, name), name_(pybind11::str(class_.attr("__qualname__"))) {
    class_.doc() = docstring(name_);
  }

  /// A data member or a getter, read-only.
  template <class Member>
  Documented& property(const char* name, Member member) {
    if constexpr (std::is_member_object_pointer_v<Member>) {
      class_.def_readonly(name, member, doc(name));
    } else {
      class_.def_property_readonly(name, member, doc(name));
    }
    return *this;
  }

  template <class Fn, class... Extra>
  Documented& method(const char* name, Fn fn, const Extra&... extra) {
    class_.def(name, std::move(fn), extra..., doc(name));
    return *this;
  }

  template <class Fn, class... Extra>
  Documented& static_method(const char* name, Fn fn, const Extra&... extra) {
    class_.def_static(name, fn, extra..., doc(name));
    return *this;
  }

  pybind11::class_<T>& type() { return class_; }

 private:
  const char* doc(const char* member) const { return docstring(name_ + "." + member); }

  pybind11::class_<T> class_;
  std::string name_;
};

}  // namespace halfwatch::python
