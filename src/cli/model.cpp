#include "cli/model.h"

#include <ATen/Context.h>
#include <fmt/format.h>
#include <halfwatch/detail/tensors.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/csrc/jit/serialization/import.h>

#include <regex>

#include "cli/inputs.h"
#include "cli/package.h"
#include "inputs/dtypes.h"
#include "inputs/torch_archive.h"
#include "render/words.h"

namespace halfwatch::cli {
namespace {

using inputs::convert;
using inputs::dtype_named;
using inputs::records_of;
using inputs::refuse;

constexpr size_t kLongestCause = 500;

constexpr std::string_view kAdvice = "give a TorchScript model, from torch.jit.save";

torch::jit::Module load_script(const std::string& file, const std::vector<std::string>& records,
                               at::Device device) {
  const auto has = [&](const char* name) {
    return std::ranges::find(records, name) != records.end();
  };
  if (has("archive_format"))
    refuse(file,
           fmt::format("it is an exported program, which needs Python; use: python -m halfwatch {}",
                       file));
  if (!has("constants.pkl"))
    refuse(file, fmt::format("it is a state dict or other data from torch.save, with no code; {}",
                             kAdvice));
  try {
    return torch::jit::load(file, device);
  } catch (const std::exception& error) {
    std::string_view message = error.what();
    message.remove_prefix(std::min(message.find_first_not_of('\n'), message.size()));
    refuse(file,
           fmt::format("this LibTorch cannot load it ({}); save it again with the same version",
                       detail::first_line(message)));
  }
}

at::Device device_named(const std::string& name) {
  if (!std::regex_match(name, std::regex(R"(cpu|cuda(:\d{1,2})?)")))
    throw Error(fmt::format("--device: '{}' is not cpu, cuda or cuda:N", name));
  const at::Device device(name);
  if (device.is_cuda() &&
      (!at::hasCUDA() || device.index() >= static_cast<int>(at::getNumGPUs()))) {
    throw Error(fmt::format("--device: this machine has no {} device", name));
  }
  return device;
}

/// Tracing and freezing put tensors into the code.
void convert_constants(torch::jit::Block& block, at::ScalarType dtype) {
  for (torch::jit::Node* node : block.nodes()) {
    for (torch::jit::Block* inner : node->blocks()) convert_constants(*inner, dtype);
    if (node->kind() != c10::prim::Constant) continue;
    const auto value = torch::jit::toIValue(node->output());
    if (!value) continue;
    // This is how a trace holds a Python number. It promotes nothing, and no conversion rounds it.
    if (value->isTensor() && value->toTensor().dim() == 0 &&
        value->toTensor().scalar_type() == at::kDouble)
      continue;
    convert(*value, std::nullopt, dtype);
    if (value->isTensor()) node->output()->inferTypeFrom(value->toTensor());
  }
}

/// Module::to would convert integer buffers, and miss containers and constants.
void convert_module(const torch::jit::Module& module, at::ScalarType dtype) {
  convert(module._ivalue(), std::nullopt, dtype);
  for (torch::jit::Function* function : module._ivalue()->compilation_unit()->get_functions()) {
    if (const auto* scripted = torch::jit::tryToGraphFunction(*function))
      convert_constants(*scripted->graph()->block(), dtype);
  }
}

}  // namespace

std::string cause_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  std::string_view message =
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  message = message.substr(0, message.find_last_not_of(" \n") + 1);
  if (message.find("TorchScript interpreter") == std::string::npos)
    return std::string(detail::first_line(message));

  // The exception's class and its message follow the last excerpt of code.
  const auto* raised = dynamic_cast<const torch::jit::JITException*>(&error);
  const auto type = raised != nullptr ? raised->getPythonClassName() : std::nullopt;
  if (const size_t excerpt = message.rfind("<--- HERE"); excerpt != std::string::npos)
    message.remove_prefix(excerpt);
  size_t start = message.find(fmt::format("\n{}: ", type.value_or("RuntimeError")));
  if (start == std::string::npos) start = message.rfind('\n');
  message.remove_prefix(start + 1);
  std::string cause(message.substr(0, kLongestCause));
  std::ranges::replace(cause, '\n', ' ');
  return message.size() > kLongestCause ? cause + " ..." : cause;
}

Model load_model(const ModelArguments& arguments) {
  const at::Device device = device_named(arguments.device);
  const auto dtype =
      arguments.dtype.empty() ? std::nullopt : std::optional(dtype_named(arguments.dtype));
  if (dtype && !c10::isFloatingType(*dtype))
    throw Error(fmt::format("--dtype: {} is not a floating-point dtype", arguments.dtype));
  const std::vector<std::string> records = records_of(arguments.path, kAdvice);
  if (std::ranges::any_of(records,
                          [](const auto& name) { return name.starts_with("data/aotinductor/"); })) {
    if (!arguments.may_be_package)
      refuse(arguments.path,
             "it is a compiled package, whose ops cannot be changed or run in another format; give "
             "the model from before it was compiled");
    return load_package(arguments);
  }
  torch::jit::Module module = load_script(arguments.path, records, device);
  module.eval();
  const auto method = module.find_method(arguments.method);
  if (!method) {
    std::string names;
    for (const auto& other : module.get_methods()) names += " " + other.name();
    refuse(arguments.path, fmt::format("it has no method '{}'; choose with --method from:{}",
                                       arguments.method, names));
  }
  if (dtype) convert_module(module, *dtype);

  at::manual_seed(arguments.seed);
  const auto parameters = c10::ArrayRef(method->function().getSchema().arguments()).slice(1);
  const auto bound = bind_inputs(parameters, arguments.inputs);
  if (!bound) {
    std::string wanted;
    for (const c10::Argument& parameter : parameters) {
      wanted += fmt::format("{}{} {}", wanted.empty() ? "" : ", ", parameter.type()->repr_str(),
                            parameter.name());
    }
    refuse(arguments.path, fmt::format("{}({}) does not take the inputs given; add each in order "
                                       "with --input FILE or --input 1x16:int64",
                                       arguments.method, wanted));
  }
  convert(c10::ivalue::Tuple::create(*bound), device, dtype);

  const auto call = [module, name = arguments.method, parameters = parameters.vec(),
                     inputs = *bound] {
    const c10::NoGradGuard no_grad;
    detail::Tensors outputs;
    detail::gather(module.get_method(name)(copy_inputs(parameters, inputs)), outputs);
    return outputs;
  };
  return {module, call, dtype};
}

}  // namespace halfwatch::cli
