#include "cli/model.h"

#include <ATen/Context.h>
#include <fmt/format.h>
#include <halfwatch/watch.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include <regex>

#include "cli/inputs.h"
#include "cli/package.h"
#include "inputs/dtypes.h"
#include "inputs/torch_archive.h"
#include "render/words.h"
#include "torch_private/no_hook.h"

namespace halfwatch::cli {
namespace {

using inputs::dtype_named;
using inputs::records_of;
using inputs::refuse;

constexpr std::string_view kAdvice = "give a TorchScript file or a .pt2 file";

void refuse_onnx(const std::string& file) {
  if (!file.ends_with(".onnx")) return;
  refuse(file,
         "ONNX is for run, forecast, compare and repair, in the command that "
         "'pip install halfwatch[onnx]' installs");
}

bool is_package(const std::vector<std::string>& records) {
  return std::ranges::any_of(
      records, [](const auto& name) { return name.starts_with("data/aotinductor/"); });
}

torch::jit::Module read_module(const std::string& file, const std::vector<std::string>& records,
                               at::Device device) {
  const auto has = [&](const char* name) {
    return std::ranges::find(records, name) != records.end();
  };
  if (has("archive_format"))
    refuse(file, fmt::format("it is an exported program, which needs Python and can only be run, "
                             "compiled or repaired; to run it, use: python -m halfwatch {}",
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

/// Lets a watch see the conversion of these, so that it judges what they lost.
void convert_again(const Originals& lossy) {
  if (lossy.empty()) return;
  const Scope scope("--dtype");
  for (const auto& [tensor, original] : lossy) tensor.copy_(original);
}

}  // namespace

Script load_script(const ModelArguments& arguments) {
  const at::Device device = device_named(arguments.device);
  refuse_onnx(arguments.path);
  const std::vector<std::string> records = records_of(arguments.path, kAdvice);
  if (is_package(records)) {
    refuse(arguments.path,
           "it is a compiled package, whose ops cannot be changed or run in another format; give "
           "the model from before it was compiled");
  }
  torch::jit::Module module = read_module(arguments.path, records, device);
  module.eval();
  const auto method = module.find_method(arguments.method);
  if (!method) {
    std::string names;
    for (const auto& other : module.get_methods()) names += " " + other.name();
    refuse(arguments.path, fmt::format("it has no method '{}'; choose with --method from:{}",
                                       arguments.method, names));
  }
  at::manual_seed(arguments.seed);
  return {module, c10::ArrayRef(method->function().getSchema().arguments()).slice(1), device};
}

Model load_model(const ModelArguments& arguments) {
  const auto dtype =
      arguments.dtype.empty() ? std::nullopt : std::optional(dtype_named(arguments.dtype));
  if (dtype && !c10::isFloatingType(*dtype))
    throw Error(fmt::format("--dtype: {} is not a floating-point dtype", arguments.dtype));
  device_named(arguments.device);
  refuse_onnx(arguments.path);
  if (arguments.may_be_package &&
      (std::filesystem::is_directory(arguments.path + "/data/aotinductor") ||
       is_package(records_of(arguments.path, kAdvice))))
    return load_package(arguments);
  const Script script = load_script(arguments);
  const Converted converted =
      dtype ? convert_module(script.module, *dtype, arguments.casts) : Converted();
  const auto bound = bind_inputs(script.parameters, arguments.inputs);
  if (!bound) refuse(arguments.path, wrong_inputs(arguments.method, script.parameters));
  inputs::move_to(c10::ivalue::Tuple::create(*bound), script.device);

  const auto call = [script, name = arguments.method, inputs = *bound, dtype,
                     weights = converted.lossy] {
    const c10::NoGradGuard no_grad;
    std::vector<c10::IValue> given = copy_inputs(script.parameters, inputs);
    if (dtype) {
      Originals lossy = weights;
      detail::unwatched([&] {
        std::ranges::move(convert_tensors(c10::ivalue::Tuple::create(given), *dtype),
                          std::back_inserter(lossy));
      });
      convert_again(lossy);
    }
    detail::Tensors outputs;
    detail::gather(script.module.get_method(name)(std::move(given)), outputs);
    return outputs;
  };
  return {script.module, call, dtype, converted.guessed};
}

}  // namespace halfwatch::cli
