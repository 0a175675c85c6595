#include "cli/package.h"

#include <ATen/Context.h>
#include <ATen/core/jit_type.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/detail/tensors.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <unistd.h>

#include "cli/inputs.h"
#include "core/cause.h"
#include "core/json_reader.h"
#include "inputs/dtypes.h"
#include "inputs/torch_archive.h"
#include "watch/packages.h"

namespace halfwatch::cli {
namespace {

using Loader = torch::inductor::AOTIModelPackageLoader;

int leaves_in(const detail::Parsed& spec) {
  int count = spec.at("type").is_null() ? 1 : 0;
  for (const detail::Parsed& child : spec.at("children_spec")) count += leaves_in(child);
  return count;
}

/// A package takes a flat list of tensors. Those that were keywords keep their names.
std::vector<c10::Argument> parameters_of(Loader& loader) {
  std::vector<c10::Argument> parameters;
  const auto add = [&](const std::string& name, const detail::Parsed& spec) {
    const int count = leaves_in(spec);
    for (int i = 0; i < count; ++i)
      parameters.emplace_back(count == 1 ? name : fmt::format("{}_{}", name, i));
  };
  detail::read_json(loader.get_call_spec().at(0), "build it again", [&](const auto& root) {
    const detail::Parsed& both = root.at(1).at("children_spec");
    for (size_t i = 0; const detail::Parsed& spec : both.at(0).at("children_spec"))
      add(fmt::format("arg{}", i++), spec);
    const auto names = detail::Parsed::parse(both.at(1).at("context").get<std::string>());
    for (size_t i = 0; const detail::Parsed& spec : both.at(1).at("children_spec"))
      add(names.at(i++).get<std::string>(), spec);
  });
  return parameters;
}

/// A package prints the cause of a failure, and then throws only that there was one.
detail::Tensors run_telling_cause(Loader& loader, const detail::Tensors& inputs) {
  const int printed = memfd_create("stderr", MFD_CLOEXEC);
  const int original = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
  if (printed < 0 || original < 0) throw Error("cannot open a file for the package's messages");
  dup2(printed, STDERR_FILENO);
  const auto restore = [&] {
    dup2(original, STDERR_FILENO);
    std::string text(lseek(printed, 0, SEEK_END), ' ');
    text.resize(std::max<ssize_t>(pread(printed, text.data(), text.size(), 0), 0));
    close(printed);
    close(original);
    return text;
  };
  try {
    detail::Tensors outputs = loader.run(inputs);
    fmt::print(stderr, "{}", restore());
    return outputs;
  } catch (const std::exception& error) {
    constexpr std::string_view kMark = "Error: ";
    const std::string text = restore();
    const size_t cause = text.rfind(kMark);
    throw Error(cause != std::string::npos ? text.substr(cause + kMark.size()) : error.what());
  }
}

}  // namespace

Model load_package(const ModelArguments& arguments) {
  const std::string& file = arguments.path;
  if (!arguments.dtype.empty())
    inputs::refuse(file, "a package keeps the dtypes that it was compiled for; leave out --dtype");
  if (arguments.method != "forward")
    inputs::refuse(file, "a package has no methods; leave out --method");
  // Without this, a package reads past the end of an input that is too small.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);  // NOLINT(concurrency-mt-unsafe): no thread yet
  std::shared_ptr<Loader> loader;
  try {
    loader = std::make_shared<Loader>(file);
  } catch (const std::exception& error) {
    inputs::refuse(file, fmt::format("this LibTorch cannot load it ({}); build it again with the "
                                     "same version, on a machine like this",
                                     detail::cause_of(error)));
  }
  auto metadata = loader->get_metadata();
  const std::string& device = metadata["AOTI_DEVICE_KEY"];
  if (arguments.device != ModelArguments().device && arguments.device != device)
    inputs::refuse(file, fmt::format("it was compiled for {}; leave out --device", device));
  const std::vector<c10::Argument> parameters = parameters_of(*loader);
  at::manual_seed(arguments.seed);
  const auto bound = bind_inputs(parameters, arguments.inputs);
  if (!bound) {
    const auto names = parameters | std::views::transform(&c10::Argument::name);
    inputs::refuse(file, fmt::format("it takes the tensors ({}), not the inputs given; add each in "
                                     "order with --input FILE or --input 1x16:int64",
                                     fmt::join(names, ", ")));
  }
  inputs::convert(c10::ivalue::Tuple::create(*bound), at::Device(device), std::nullopt);
  const auto call = [loader, parameters, inputs = *bound,
                     probed = metadata.contains("halfwatch_probes")] {
    detail::Tensors given;
    for (const c10::IValue& input : copy_inputs(parameters, inputs))
      given.push_back(input.toTensor());
    detail::Tensors outputs = run_telling_cause(*loader, given);
    // A watch notices such a package by itself, unless it returns only integers.
    if (!probed && std::ranges::none_of(outputs, &at::Tensor::is_floating_point))
      detail::declare_unobserved(detail::kPackage, detail::kInsidePackage);
    return outputs;
  };
  return {{}, call, std::nullopt};
}

}  // namespace halfwatch::cli
