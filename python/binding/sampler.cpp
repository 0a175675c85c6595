#include "sampler.h"

#include <halfwatch/detail/host.h>
#include <halfwatch/detail/sampler.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/summary.h"
#include "documented.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

py::dict counts_of(const Counters& counters) {
  py::dict counts;
  counts["requests"] = counters.requests;
  counts["watched"] = counters.watched;
  counts["findings"] = counters.findings;
  counts["bad_results"] = counters.bad_results;
  counts["not_reproduced"] = counters.not_reproduced;
  return counts;
}

}  // namespace

void bind_sampler(py::module_& module) {
  using detail::Attempt;
  using detail::Sampler;
  Documented<Counters>(module, "Counters")
      .property("requests", &Counters::requests)
      .property("watched", &Counters::watched)
      .property("findings", &Counters::findings)
      .property("bad_results", &Counters::bad_results)
      .property("not_reproduced", &Counters::not_reproduced)
      .method("keys", [](const Counters& counters) { return py::list(counts_of(counters)); })
      .method("__getitem__",
              [](const Counters& counters, const py::object& name) {
                return py::object(counts_of(counters)[name]);
              })
      .method("__repr__", [](const Counters& counters) { return py::repr(counts_of(counters)); });
  const py::class_<Attempt> attempt(module, "Attempt");
  py::class_<Sampler>(module, "Sampler")
      .def(py::init<const Options&, int64_t, bool>())
      .def("admit", &Sampler::admit, py::arg("step") = py::none())
      .def("watch_next", &Sampler::watch_next)
      .def("adopt", &Sampler::adopt)
      .def("is_news", &Sampler::is_news)
      .def("look_at",
           [](Sampler& sampler, detail::Tensors tensors, const std::vector<double>& numbers,
              const detail::Tensors& arrays, std::optional<Report> report) {
             detail::Result result{std::move(tensors)};
             detail::count_numbers(numbers, result.numbers);
             for (const at::Tensor& array : arrays)
               detail::accumulate(result.numbers, stats(array));
             return sampler.look_at(result, std::move(report));
           })
      .def("look_at_exception", &Sampler::look_at_exception)
      .def("grant_rerun", &Sampler::grant_rerun)
      .def("close", &Sampler::close)
      .def("set_enabled", &Sampler::set_enabled)
      .def("set_sample_every", &Sampler::set_sample_every)
      .def("counters", &Sampler::counters)
      .def("report", &Sampler::report);
  module.def("worst_in", detail::worst_in);
}

}  // namespace halfwatch::python
