#include "repair.h"

#include <halfwatch/detail/repair.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "cli/inputs.h"
#include "core/cause.h"

namespace py = pybind11;

namespace halfwatch::python {
namespace {

using detail::Conversion;
using detail::Graph;
using detail::Repair;
using detail::ScriptRepair;

struct Observer {
  detail::Observe observe;
};

/// Tensors, numbers and sequences of those. Of anything else, it matters only that it was given.
c10::IValue as_observed(const py::handle& value) {
  if (value.is_none()) return {};
  if (THPVariable_Check(value.ptr())) return value.cast<at::Tensor>();
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::float_>(value) || py::isinstance<py::int_>(value))
    return value.cast<double>();
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value)) return true;
  std::vector<c10::IValue> items;
  for (const py::handle& item : value) items.push_back(as_observed(item));
  return c10::ivalue::Tuple::create(std::move(items));
}

void bind_graph(py::module_& module) {
  using Kind = Graph::Node::Kind;
  py::class_<Graph> graph(module, "Graph");
  py::enum_<Kind>(graph, "Kind")
      .value("input", Kind::input)
      .value("weight", Kind::weight)
      .value("op", Kind::op)
      .value("view", Kind::view)
      .value("store", Kind::store)
      .value("opaque", Kind::opaque);
  graph.def(py::init<>())
      .def(
          "add_value",
          [](Graph& graph, std::string name, bool container, bool external, bool stays_wide) {
            graph.values.push_back({container, external, stays_wide, std::move(name)});
            return graph.values.size() - 1;
          },
          py::arg(), py::arg(), py::arg(), py::arg() = false)
      .def("add_onnx_node",
           [](Graph& graph, Kind kind, const c10::FunctionSchema* like,
              std::array<std::string, 4> identity, std::string path, std::string source,
              std::vector<std::vector<size_t>> args, std::vector<size_t> results) {
             auto& [name, op, neighbours, why_fixed] = identity;
             graph.nodes
                 .emplace_back(Graph::Node{.kind = kind,
                                           .module = std::move(path),
                                           .source = std::move(source),
                                           .args = std::move(args),
                                           .results = std::move(results)})
                 .set_onnx(
                     {std::move(name), std::move(op), std::move(neighbours), std::move(why_fixed)},
                     like);
             return graph.nodes.size() - 1;
           })
      .def("add_node", [](Graph& graph, Kind kind, const py::object& op, std::string path,
                          std::string source, std::vector<std::vector<size_t>> args,
                          std::vector<size_t> results) {
        Graph::Node& node = graph.nodes.emplace_back(Graph::Node{.kind = kind,
                                                                 .module = std::move(path),
                                                                 .source = std::move(source),
                                                                 .args = std::move(args),
                                                                 .results = std::move(results)});
        if (kind == Kind::op) {
          node.set_schema(op.cast<const c10::FunctionSchema&>());
        } else {
          node.set_name(op.cast<std::string>());
        }
      });
  py::class_<Observer>(module, "Observer")
      .def("saw", [](const Observer& observer, size_t index, const py::list& args,
                     const py::list& results) {
        observer.observe(index, as_observed(args).toTupleRef().elements().asArrayRef(),
                         as_observed(results).toTupleRef().elements().asArrayRef());
      });
}

void bind_layout(py::module_& module) {
  py::class_<Conversion> conversion(module, "Conversion");
  py::class_<Conversion::Cast>(conversion, "Cast")
      .def_readonly("position", &Conversion::Cast::position)
      .def_readonly("value", &Conversion::Cast::value)
      .def_readonly("dtype", &Conversion::Cast::dtype)
      .def_readonly("saturates", &Conversion::Cast::saturates)
      .def_readonly("shared", &Conversion::Cast::shared);
  py::class_<Conversion::Shift>(conversion, "Shift")
      .def_readonly("position", &Conversion::Shift::position)
      .def_readonly("value", &Conversion::Shift::value)
      .def_readonly("dtype", &Conversion::Shift::dtype)
      .def_readonly("factors", &Conversion::Shift::factors)
      .def_readonly("shared", &Conversion::Shift::shared);
  py::class_<Conversion::Edit>(conversion, "Edit")
      .def_readonly("dtype", &Conversion::Edit::dtype)
      .def_readonly("casts", &Conversion::Edit::casts)
      .def_readonly("masks", &Conversion::Edit::masks)
      .def_readonly("dtype_position", &Conversion::Edit::dtype_position)
      .def_readonly("borrows_type", &Conversion::Edit::borrows_type)
      .def_readonly("shifts", &Conversion::Edit::shifts)
      .def_readonly("numbers", &Conversion::Edit::numbers)
      .def_readonly("epsilons", &Conversion::Edit::epsilons)
      .def_readonly("lift", &Conversion::Edit::lift);
  conversion
      .def("is_mask",
           [](const Conversion& conversion, size_t value) {
             return conversion.types.at(value) == Conversion::Type::narrow_mask;
           })
      .def_readonly("narrow", &Conversion::narrow)
      .def_readonly("lowest", &Conversion::lowest)
      .def_readonly("edits", &Conversion::edits)
      .def("is_narrow", &Conversion::is_narrow)
      .def("exponent", &Conversion::exponent)
      .def("stored", &Conversion::stored);
}

void bind_scales(py::module_& module) {
  using detail::Ranges;
  using detail::Scales;
  py::class_<Ranges> ranges(module, "Ranges");
  py::class_<Ranges::Value>(ranges, "Value")
      .def_readonly("storage", &Ranges::Value::storage)
      .def_readonly("peak", &Ranges::Value::peak)
      .def_readonly("quietest", &Ranges::Value::quietest)
      .def_readonly("real", &Ranges::Value::real)
      .def_readonly("unscaled", &Ranges::Value::unscaled)
      .def_readonly("unlimited", &Ranges::Value::unlimited)
      .def_readonly("mask", &Ranges::Value::mask);
  py::enum_<Ranges::Access>(ranges, "Access")
      .value("multiplied", Ranges::Access::multiplied)
      .value("as_stored", Ranges::Access::as_stored)
      .value("zeros", Ranges::Access::zeros);
  py::class_<Ranges::Operand>(ranges, "Operand")
      .def_readonly("position", &Ranges::Operand::position)
      .def_readonly("value", &Ranges::Operand::value)
      .def_readonly("peak", &Ranges::Operand::peak)
      .def_readonly("access", &Ranges::Operand::access);
  py::class_<Ranges::Node>(ranges, "Node")
      .def_readonly("operands", &Ranges::Node::operands)
      .def_readonly("masks", &Ranges::Node::masks)
      .def_readonly("inside", &Ranges::Node::inside)
      .def_readonly("wide", &Ranges::Node::wide)
      .def_readonly("view", &Ranges::Node::view)
      .def_readonly("opaque", &Ranges::Node::opaque);
  ranges.def_readonly("values", &Ranges::values)
      .def_readonly("nodes", &Ranges::nodes)
      .def_readonly("most", &Ranges::most)
      .def_readonly("least", &Ranges::least);
  py::class_<Scales> scales(module, "Scales");
  py::class_<Scales::Node>(scales, "Node")
      .def(py::init<std::vector<int>, std::map<size_t, int>, std::vector<size_t>, std::set<size_t>,
                    int, int>());
  scales.def(py::init<std::vector<int>, std::vector<Scales::Node>, std::set<size_t>>());
}

void bind_verification(py::module_& module) {
  using detail::Deviation;
  using detail::Steps;
  py::class_<Deviation>(module, "Deviation")
      .def(py::init<>())
      .def("add", &Deviation::add)
      .def("within", &Deviation::within)
      .def("text", &Deviation::text)
      .def_readonly("error", &Deviation::error);
  py::class_<Steps>(module, "Steps")
      .def(py::init<const std::vector<detail::Tensors>&, at::ScalarType>())
      .def_readonly("source", &Steps::source)
      .def_readonly("steps", &Steps::steps)
      .def_readonly("sizes", &Steps::sizes);
  module.attr("STEPS") = detail::kSteps;
  module.def("check_repair", detail::check_repair);
  module.def("aim_for", detail::aim_for);
  module.def("first_step", detail::first_step);
  module.def("grows", detail::grows);
  module.def("may_grow", detail::may_grow);
  module.def("has_outlier", detail::has_outlier);
  module.def("exponent_rule", detail::exponent_rule);
  module.def("needs_digits", detail::needs_digits);
  module.def("covered_by_inputs", detail::covered_by_inputs);
  module.def("covered_by_growth", detail::covered_by_growth);
  module.def("resized",
             [](const at::Tensor& tensor, const std::vector<int64_t>& shape,
                at::ScalarType narrow) { return detail::resized(tensor, shape, narrow); });
  module.def("eager_plan", [](std::string dtype, std::vector<Plan::Submodule> submodules,
                              const std::vector<std::string>& modules, double error, int passes,
                              std::optional<double> narrow_weights,
                              std::vector<std::string> covered, std::vector<std::string> warnings) {
    Plan plan{.verified = true,
              .error = error,
              .passes = passes,
              .dtype = std::move(dtype),
              .narrow_weights = narrow_weights,
              .warnings = std::move(warnings),
              .covered = std::move(covered),
              .submodules = std::move(submodules)};
    detail::account_for_submodules(plan, modules);
    return plan;
  });
}

c10::ArrayRef<c10::Argument> parameters_of(const torch::jit::Module& model) {
  const auto forward = model.find_method("forward");
  if (!forward) throw Error("repair: the model has no method 'forward'");
  return c10::ArrayRef(forward->function().getSchema().arguments()).slice(1);
}

void bind_script(py::module_& module) {
  module.def("read_calls",
             [](const torch::jit::Module& model, const std::vector<std::string>& texts) {
               py::list calls;
               for (const auto& call : cli::bind_calls("forward", parameters_of(model), texts))
                 calls.append(torch::jit::toPyObject(c10::ivalue::Tuple::create(call)));
               return calls;
             });
  py::class_<ScriptRepair>(module, "ScriptRepair")
      .def(py::init([](const torch::jit::Module& model,
                       const std::vector<std::pair<py::tuple, py::dict>>& calls,
                       at::ScalarType dtype, const RepairOptions& options, bool unfused) {
        parameters_of(model);
        ScriptRepair::Inputs inputs;
        for (const auto& [args, kwargs] : calls) {
          try {
            const torch::jit::Stack stack = torch::jit::createStackForSchema(
                model.get_method("forward").function().getSchema(), args,
                py::reinterpret_borrow<py::kwargs>(kwargs), model._ivalue());
            inputs.emplace_back(stack.begin() + 1, stack.end());
          } catch (const std::runtime_error& error) {
            throw Error("repair: input " + std::to_string(inputs.size() + 1) + ": " +
                        detail::cause_of(error));
          }
        }
        return ScriptRepair(model, "forward", inputs, dtype, options, unfused);
      }))
      .def_readonly("search", &ScriptRepair::search)
      .def("write", &ScriptRepair::write);
}

}  // namespace

void bind_repair(py::module_& module) {
  bind_graph(module);
  bind_layout(module);
  bind_scales(module);
  bind_verification(module);
  py::class_<RepairOptions>(module, "RepairOptions")
      .def(py::init<double, double, decltype(RepairOptions::progress)>());
  py::class_<Repair>(module, "Repair")
      .def(py::init([](const Graph& graph, size_t inputs, std::vector<std::string> limits,
                       std::string free_sizes, bool beyond_limits,
                       const std::function<detail::Runner(Observer)>& observed,
                       decltype(detail::Program::written) written, at::ScalarType dtype,
                       const RepairOptions& options, bool unfused, detail::Solver solver) {
        const auto wrapped = [&](const detail::Observe& observe) { return observed({observe}); };
        return Repair({graph, inputs, std::move(limits), std::move(free_sizes), beyond_limits,
                       wrapped, std::move(written), std::move(solver)},
                      dtype, options, unfused);
      }))
      .def_property_readonly("plan", [](const Repair& repair) { return repair.plan; })
      .def_readonly("conversion", &Repair::conversion)
      .def("set_block_list",
           [](Repair& repair, std::vector<std::string> names) {
             repair.plan.block_list = std::move(names);
           })
      .def("warn", [](Repair& repair,
                      std::string warning) { repair.plan.warnings.push_back(std::move(warning)); })
      .def("verify", &Repair::verify)
      .def("check", &Repair::check);
  bind_script(module);
}

}  // namespace halfwatch::python
