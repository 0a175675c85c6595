#include "results.h"

#include <halfwatch/capture.h>
#include <halfwatch/remedy.h>
#include <halfwatch/report.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <sstream>

#include "cli/checks.h"
#include "cli/children.h"
#include "core/files.h"
#include "documented.h"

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
  Documented<Stats>(module, "Stats")
      .property("numel", &Stats::numel)
      .property("nan", &Stats::nan)
      .property("pos_inf", &Stats::pos_inf)
      .property("neg_inf", &Stats::neg_inf)
      .property("zeros", &Stats::zeros)
      .property("min", &Stats::min)
      .property("max", &Stats::max)
      .property("min_abs", &Stats::min_abs)
      .method(
          "__eq__", [](const Stats& a, const Stats& b) { return a == b; }, py::is_operator())
      .method("__repr__",
              repr_of({"numel", "nan", "pos_inf", "neg_inf", "zeros", "min", "max", "min_abs"}));
  Documented<TensorSummary>(module, "TensorSummary")
      .property("dtype", &TensorSummary::dtype)
      .property("shape", &TensorSummary::shape)
      .property("stats", &TensorSummary::stats)
      .property("name", &TensorSummary::name)
      .property("from_", &TensorSummary::from)
      .method("__repr__", repr_of({"name", "dtype", "shape", "stats", "from_"}));
  Documented<OpRecord>(module, "OpRecord")
      .property("index", &OpRecord::index)
      .property("op", &OpRecord::op)
      .property("scope", &OpRecord::scope)
      .property("outputs", &OpRecord::outputs)
      .method("__repr__", repr_of({"index", "op", "scope"}));
  Documented<Finding>(module, "Finding")
      .property("kind", [](const Finding& finding) { return to_string(finding.kind); })
      .property("op", &Finding::op)
      .property("scope", &Finding::scope)
      .property("index", &Finding::index)
      .property("source", &Finding::source)
      .property("operands", &Finding::operands)
      .property("outputs", &Finding::outputs)
      .property("reason", &Finding::reason)
      .property("consequence", &Finding::consequence)
      .property("remedy", &Finding::remedy)
      .property("before", &Finding::before)
      .property("trail", &Finding::trail)
      .property("count", &Finding::count)
      .property("received", &Finding::received)
      .property("rank", &Finding::rank)
      .property("label", &Finding::label)
      .property("capture", &Finding::capture)
      .property("evidence", &Finding::evidence)
      .property("callers", &Finding::callers)
      .property("module", &Finding::module)
      .property("true_max", &Finding::true_max)
      .property("step", &Finding::step)
      .method("__str__", text_of<Finding>)
      .method("__repr__", repr_of({"kind", "op", "scope", "index"}));
  Documented<Site>(module, "Site")
      .property("scope", &Site::scope)
      .property("op", &Site::op)
      .property("dtype", &Site::dtype)
      .property("calls", &Site::calls)
      .property("stats", &Site::stats)
      .property("headroom", &Site::headroom)
      .method("__repr__", repr_of({"scope", "op", "calls", "headroom"}));
  Documented<History>(module, "History")
      .property("scope", &History::scope)
      .property("steps", &History::steps)
      .property("headroom", &History::headroom)
      .method("__repr__", repr_of({"scope", "steps", "headroom"}));
  Documented<Trend>(module, "Trend")
      .property("scope", &Trend::scope)
      .property("op", &Trend::op)
      .property("step", &Trend::step)
      .property("headroom", &Trend::headroom)
      .property("overflow_step", &Trend::overflow_step)
      .method("__str__", text_of<Trend>)
      .method("__repr__", repr_of({"scope", "op", "overflow_step"}));
  Documented<Unobserved>(module, "Unobserved")
      .property("op", &Unobserved::op)
      .property("reason", &Unobserved::reason)
      .property("count", &Unobserved::count)
      .method("__repr__", repr_of({"op", "reason", "count"}));
  Documented<Counts>(module, "Counts")
      .property("ops", &Counts::ops)
      .property("observed", &Counts::observed)
      .property("excluded", &Counts::excluded)
      .property("dropped_ops", &Counts::dropped_ops)
      .property("dropped_findings", &Counts::dropped_findings)
      .property("dropped_notes", &Counts::dropped_notes)
      .property("dropped_sites", &Counts::dropped_sites)
      .property("unsampled", &Counts::unsampled)
      .property("unexplained", &Counts::unexplained)
      .property("not_reproduced", &Counts::not_reproduced)
      .method("__repr__", repr_of({"ops", "observed", "excluded"}));
}

void bind_report(py::module_& module) {
  Documented<Report>(module, "Report")
      .property("ok", &Report::ok)
      .property("first", &Report::first)
      .property("findings", &Report::findings)
      .property("notes", &Report::notes)
      .property("ops", &Report::ops)
      .property("sites", &Report::sites)
      .property("modules", &Report::modules)
      .property("history", &Report::history)
      .property("trends", &Report::trends)
      .property("unobserved", &Report::unobserved)
      .property("warnings", &Report::warnings)
      .property("counts", &Report::counts)
      .property("label", &Report::label)
      .property("rank", &Report::rank)
      .property("target", &Report::target)
      .method("to_text", &Report::to_text, "colour"_a = false)
      .method("to_table", &Report::to_table)
      .method("to_json", &Report::to_json)
      .method("to_html", &Report::to_html)
      .method("save", &Report::save, "path"_a)
      .static_method("from_json", &Report::from_json, "json"_a)
      .static_method("load", &Report::load, "path"_a)
      .method("__str__", text_of<Report>)
      .method("__repr__", text_of<Report>)
      .type()
      .def(py::pickle([](const Report& report) { return report.to_json(); },
                      [](const std::string& json) { return Report::from_json(json); }));
  Documented<Difference>(module, "Difference")
      .property("a", &Difference::a)
      .property("b", &Difference::b)
      .property("reason", &Difference::reason)
      .method("__repr__", text_of<Difference>);
  Documented<Regression>(module, "Regression")
      .property("scope", &Regression::scope)
      .property("op", &Regression::op)
      .property("finding", &Regression::finding)
      .property("dtype", &Regression::dtype)
      .property("baseline_headroom", &Regression::baseline_headroom)
      .property("headroom", &Regression::headroom)
      .method("__repr__", text_of<Regression>);
  Documented<Replay>(module, "Replay")
      .property("report", &Replay::report)
      .property("op", &Replay::op)
      .property("narrow", &Replay::narrow)
      .property("wide", &Replay::wide)
      .property("narrow_error", &Replay::narrow_error)
      .property("wide_error", &Replay::wide_error)
      .property("reproduced", &Replay::reproduced)
      .method("__repr__", text_of<Replay>);
  module.def("merge", &merge, "reports"_a, docstring("merge"));
  module.def("diff", &diff, "a"_a, "b"_a, "tolerance"_a = 0.05, docstring("diff"));
  module.def("regressions", &regressions, "baseline"_a, "report"_a, "bits"_a = 1.0,
             docstring("regressions"));
  module.def("against_baseline", &cli::against_baseline);
  module.def("replay", &replay, "capture"_a, docstring("replay"));
  module.def("write_file", &detail::write_file);
  module.def("for_this_rank", [](const std::filesystem::path& output) {
    return std::filesystem::path(cli::for_this_rank(output));
  });
  module.def("with_children", &cli::with_children);
  module.def("check_outputs", &cli::check_outputs);
  module.def("check_repair_outputs", &cli::check_repair_outputs);
  module.def("held_to", &cli::held_to);
  module.def("under_either", &cli::under_either);
}

void bind_plan(py::module_& module) {
  using Entry = Plan::Entry;
  Documented<Plan> plan(module, "Plan");
  Documented<Entry>(plan.type(), "Entry")
      .property("scope", &Entry::scope)
      .property("op", &Entry::op)
      .property("after", &Entry::after)
      .method(
          "__eq__", [](const Entry& a, const Entry& b) { return a == b; }, py::is_operator())
      .method("__repr__", repr_of({"scope", "op"}))
      .type()
      .def(py::init<std::string, std::string, std::optional<std::string>>(), "scope"_a, "op"_a,
           "after"_a = py::none());
  Documented<Plan::Advice>(plan.type(), "Advice")
      .property("modules", &Plan::Advice::modules)
      .property("ops", &Plan::Advice::ops)
      .property("source", &Plan::Advice::source)
      .property("why", &Plan::Advice::why)
      .property("count", &Plan::Advice::count)
      .property("matched", &Plan::Advice::matched)
      .method("__repr__", repr_of({"modules", "ops", "source"}));
  using Submodule = Plan::Submodule;
  Documented<Submodule>(plan.type(), "Submodule")
      .property("path", &Submodule::path)
      .property("wide", &Submodule::wide)
      .property("inputs", &Submodule::inputs)
      .property("outputs", &Submodule::outputs)
      .property("why", &Submodule::why)
      .method("__repr__", repr_of({"path", "wide", "inputs", "outputs"}))
      .type()
      .def(py::init<std::string, bool, std::string, std::string, std::string>());
  using Scaled = Plan::ScaledTensor;
  Documented<Scaled>(plan.type(), "ScaledTensor")
      .property("name", &Scaled::name)
      .property("module", &Scaled::module)
      .property("weight", &Scaled::weight)
      .property("exponent", &Scaled::exponent)
      .property("headroom_before", &Scaled::headroom_before)
      .property("headroom_after", &Scaled::headroom_after)
      .method("__repr__", repr_of({"name", "exponent"}));
  using Multiplication = Plan::Multiplication;
  Documented<Multiplication>(plan.type(), "Multiplication")
      .property("tensor", &Multiplication::tensor)
      .property("module", &Multiplication::module)
      .property("reader", &Multiplication::reader)
      .property("factor", &Multiplication::factor)
      .property("dtype", &Multiplication::dtype)
      .method("__repr__", repr_of({"tensor", "reader", "factor"}));
  Documented<Plan::Rescaling>(plan.type(), "Rescaling")
      .property("tensors", &Plan::Rescaling::tensors)
      .property("multiplications", &Plan::Rescaling::multiplications)
      .property("headroom_before", &Plan::Rescaling::headroom_before)
      .property("headroom_after", &Plan::Rescaling::headroom_after)
      .method("__repr__", repr_of({"headroom_before", "headroom_after"}));
  plan.type().def(
      py::init([](std::vector<Entry> entries) { return Plan{.entries = std::move(entries)}; }),
      "entries"_a = std::vector<Entry>());
  plan.property("entries", &Plan::entries)
      .property("verified", &Plan::verified)
      .property("reason", &Plan::reason)
      .property("error", &Plan::error)
      .property("passes", &Plan::passes)
      .property("advice", &Plan::advice)
      .property("dtype", &Plan::dtype)
      .property("narrow_weights", &Plan::narrow_weights)
      .property("narrow_matmuls", &Plan::narrow_matmuls)
      .property("warnings", &Plan::warnings)
      .property("covered", &Plan::covered)
      .property("block_list", &Plan::block_list)
      .property("submodules", &Plan::submodules)
      .property("rescaling", &Plan::rescaling)
      .method("to_python",
              [](const py::object& self) {
                return py::module_::import("halfwatch._repair.patch").attr("to_python")(self);
              })
      .method("to_json", &Plan::to_json)
      .method("save", &Plan::save, "path"_a)
      .static_method("from_json", &Plan::from_json, "json"_a)
      .static_method("load", &Plan::load, "path"_a)
      .method("__len__", &Plan::size)
      .method("__repr__", text_of<Plan>);
}

}  // namespace

void bind_results(py::module_& module) {
  bind_parts(module);
  bind_report(module);
  bind_plan(module);
}

}  // namespace halfwatch::python
