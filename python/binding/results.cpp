#include "results.h"

#include <halfwatch/capture.h>
#include <halfwatch/remedy.h>
#include <halfwatch/report.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <sstream>

#include "cli/checks.h"
#include "core/files.h"

namespace py = pybind11;
using namespace py::literals;

namespace halfwatch::python {
namespace {

template <class T>
std::string text_of(const T& value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

/// A repr that lists the named attributes.
auto repr_of(std::vector<const char*> names) {
  return [names = std::move(names)](const py::object& self) {
    py::list parts;
    for (const char* name : names) parts.append(py::str("{}={!r}").format(name, self.attr(name)));
    return py::str("{}({})").format(py::type::of(self).attr("__name__"),
                                    py::str(", ").attr("join")(parts));
  };
}

void bind_parts(py::module_& module) {
  py::class_<Stats>(module, "Stats")
      .def_readonly("numel", &Stats::numel)
      .def_readonly("nan", &Stats::nan)
      .def_readonly("pos_inf", &Stats::pos_inf)
      .def_readonly("neg_inf", &Stats::neg_inf)
      .def_readonly("zeros", &Stats::zeros)
      .def_readonly("min", &Stats::min)
      .def_readonly("max", &Stats::max)
      .def_readonly("min_abs", &Stats::min_abs)
      .def(
          "__eq__", [](const Stats& a, const Stats& b) { return a == b; }, py::is_operator())
      .def("__repr__",
           repr_of({"numel", "nan", "pos_inf", "neg_inf", "zeros", "min", "max", "min_abs"}));
  py::class_<TensorSummary>(module, "TensorSummary")
      .def_readonly("dtype", &TensorSummary::dtype)
      .def_readonly("shape", &TensorSummary::shape)
      .def_readonly("stats", &TensorSummary::stats)
      .def_readonly("name", &TensorSummary::name)
      .def_readonly("from_", &TensorSummary::from)
      .def("__repr__", repr_of({"name", "dtype", "shape", "stats", "from_"}));
  py::class_<OpRecord>(module, "OpRecord")
      .def_readonly("index", &OpRecord::index)
      .def_readonly("op", &OpRecord::op)
      .def_readonly("scope", &OpRecord::scope)
      .def_readonly("outputs", &OpRecord::outputs)
      .def("__repr__", repr_of({"index", "op", "scope"}));
  py::class_<Finding>(module, "Finding")
      .def_property_readonly("kind", [](const Finding& finding) { return to_string(finding.kind); })
      .def_readonly("op", &Finding::op)
      .def_readonly("scope", &Finding::scope)
      .def_readonly("index", &Finding::index)
      .def_readonly("source", &Finding::source)
      .def_readonly("operands", &Finding::operands)
      .def_readonly("outputs", &Finding::outputs)
      .def_readonly("reason", &Finding::reason)
      .def_readonly("consequence", &Finding::consequence)
      .def_readonly("remedy", &Finding::remedy)
      .def_readonly("before", &Finding::before)
      .def_readonly("trail", &Finding::trail)
      .def_readonly("count", &Finding::count)
      .def_readonly("received", &Finding::received)
      .def_readonly("rank", &Finding::rank)
      .def_readonly("label", &Finding::label)
      .def_readonly("capture", &Finding::capture)
      .def_readonly("evidence", &Finding::evidence)
      .def_readonly("callers", &Finding::callers)
      .def_readonly("module", &Finding::module)
      .def_readonly("true_max", &Finding::true_max)
      .def("__str__", text_of<Finding>)
      .def("__repr__", repr_of({"kind", "op", "scope", "index"}));
  py::class_<Site>(module, "Site")
      .def_readonly("scope", &Site::scope)
      .def_readonly("op", &Site::op)
      .def_readonly("dtype", &Site::dtype)
      .def_readonly("calls", &Site::calls)
      .def_readonly("stats", &Site::stats)
      .def_readonly("headroom", &Site::headroom)
      .def("__repr__", repr_of({"scope", "op", "calls", "headroom"}));
  py::class_<Unobserved>(module, "Unobserved")
      .def_readonly("op", &Unobserved::op)
      .def_readonly("reason", &Unobserved::reason)
      .def_readonly("count", &Unobserved::count)
      .def("__repr__", repr_of({"op", "reason", "count"}));
  py::class_<Counts>(module, "Counts")
      .def_readonly("ops", &Counts::ops)
      .def_readonly("observed", &Counts::observed)
      .def_readonly("excluded", &Counts::excluded)
      .def_readonly("dropped_ops", &Counts::dropped_ops)
      .def_readonly("dropped_findings", &Counts::dropped_findings)
      .def_readonly("dropped_notes", &Counts::dropped_notes)
      .def_readonly("dropped_sites", &Counts::dropped_sites)
      .def("__repr__", repr_of({"ops", "observed", "excluded"}));
}

void bind_report(py::module_& module) {
  py::class_<Report>(module, "Report")
      .def_property_readonly("ok", &Report::ok)
      .def_property_readonly("first", &Report::first)
      .def_property_readonly("findings", &Report::findings)
      .def_property_readonly("notes", &Report::notes)
      .def_property_readonly("ops", &Report::ops)
      .def_property_readonly("sites", &Report::sites)
      .def_property_readonly("modules", &Report::modules)
      .def_property_readonly("unobserved", &Report::unobserved)
      .def_property_readonly("warnings", &Report::warnings)
      .def_property_readonly("counts", &Report::counts)
      .def_property_readonly("label", &Report::label)
      .def_property_readonly("rank", &Report::rank)
      .def_property_readonly("target", &Report::target)
      .def("to_text", &Report::to_text, "colour"_a = false)
      .def("to_table", &Report::to_table)
      .def("to_json", &Report::to_json)
      .def("to_html", &Report::to_html)
      .def("save", &Report::save, "path"_a)
      .def_static("from_json", &Report::from_json, "json"_a)
      .def_static("load", &Report::load, "path"_a)
      .def(py::pickle([](const Report& report) { return report.to_json(); },
                      [](const std::string& json) { return Report::from_json(json); }))
      .def("__str__", text_of<Report>)
      .def("__repr__", text_of<Report>);
  py::class_<Difference>(module, "Difference")
      .def_readonly("a", &Difference::a)
      .def_readonly("b", &Difference::b)
      .def_readonly("reason", &Difference::reason)
      .def("__repr__", text_of<Difference>);
  py::class_<Regression>(module, "Regression")
      .def_readonly("scope", &Regression::scope)
      .def_readonly("op", &Regression::op)
      .def_readonly("finding", &Regression::finding)
      .def_readonly("dtype", &Regression::dtype)
      .def_readonly("baseline_headroom", &Regression::baseline_headroom)
      .def_readonly("headroom", &Regression::headroom)
      .def("__repr__", text_of<Regression>);
  py::class_<Replay>(module, "Replay")
      .def_readonly("report", &Replay::report)
      .def_readonly("op", &Replay::op)
      .def_readonly("narrow", &Replay::narrow)
      .def_readonly("wide", &Replay::wide)
      .def_readonly("narrow_error", &Replay::narrow_error)
      .def_readonly("wide_error", &Replay::wide_error)
      .def_readonly("reproduced", &Replay::reproduced)
      .def("__repr__", text_of<Replay>);
  module.def("merge", &merge, "reports"_a);
  module.def("diff", &diff, "a"_a, "b"_a, "tolerance"_a = 0.05);
  module.def("regressions", &regressions, "baseline"_a, "report"_a, "bits"_a = 1.0);
  module.def("against_baseline", &cli::against_baseline);
  module.def("replay", &replay, "capture"_a);
  module.def("write_file", &detail::write_file);
  module.def("check_outputs", &cli::check_outputs);
  module.def("check_repair_outputs", &cli::check_repair_outputs);
  module.def("held_to", &cli::held_to);
}

void bind_plan(py::module_& module) {
  using Entry = Plan::Entry;
  py::class_<Plan> plan(module, "Plan");
  py::class_<Entry>(plan, "Entry")
      .def(py::init<std::string, std::string, std::optional<std::string>>(), "scope"_a, "op"_a,
           "after"_a = py::none())
      .def_readonly("scope", &Entry::scope)
      .def_readonly("op", &Entry::op)
      .def_readonly("after", &Entry::after)
      .def(
          "__eq__", [](const Entry& a, const Entry& b) { return a == b; }, py::is_operator())
      .def("__repr__", repr_of({"scope", "op"}));
  py::class_<Plan::Advice>(plan, "Advice")
      .def_readonly("modules", &Plan::Advice::modules)
      .def_readonly("ops", &Plan::Advice::ops)
      .def_readonly("source", &Plan::Advice::source)
      .def_readonly("why", &Plan::Advice::why)
      .def_readonly("count", &Plan::Advice::count)
      .def_readonly("matched", &Plan::Advice::matched)
      .def("__repr__", repr_of({"modules", "ops", "source"}));
  plan.def(py::init([](std::vector<Entry> entries) { return Plan{.entries = std::move(entries)}; }),
           "entries"_a = std::vector<Entry>())
      .def_readonly("entries", &Plan::entries)
      .def_readonly("verified", &Plan::verified)
      .def_readonly("reason", &Plan::reason)
      .def_readonly("error", &Plan::error)
      .def_readonly("passes", &Plan::passes)
      .def_readonly("advice", &Plan::advice)
      .def_readonly("dtype", &Plan::dtype)
      .def_readonly("narrow_weights", &Plan::narrow_weights)
      .def_readonly("narrow_matmuls", &Plan::narrow_matmuls)
      .def_readonly("warnings", &Plan::warnings)
      .def("to_json", &Plan::to_json)
      .def("save", &Plan::save, "path"_a)
      .def_static("from_json", &Plan::from_json, "json"_a)
      .def_static("load", &Plan::load, "path"_a)
      .def("__len__", &Plan::size)
      .def("__repr__", text_of<Plan>);
}

}  // namespace

void bind_results(py::module_& module) {
  bind_parts(module);
  bind_report(module);
  bind_plan(module);
}

}  // namespace halfwatch::python
