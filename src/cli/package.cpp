#include "cli/package.h"

#include <ATen/Context.h>
#include <ATen/core/jit_type.h>
#include <caffe2/serialize/inline_container.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/detail/tensors.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <unistd.h>

#include <set>

#include "cli/inputs.h"
#include "core/cause.h"
#include "core/files.h"
#include "core/json_reader.h"
#include "inputs/dtypes.h"
#include "inputs/torch_archive.h"

namespace halfwatch::cli {
namespace {

namespace fs = std::filesystem;
using Loader = torch::inductor::AOTIModelPackageLoader;

int leaves_in(const detail::Parsed& spec) {
  int count = spec.at("type").is_null() ? 1 : 0;
  for (const detail::Parsed& child : spec.at("children_spec")) count += leaves_in(child);
  return count;
}

/// A package's files, zipped or unpacked.
class Contents {
 public:
  explicit Contents(const std::string& path) : path_(path) {
    if (!fs::is_directory(path)) zip_.emplace(path);
  }

  [[nodiscard]] std::set<std::string> models() {
    std::set<std::string> names;
    for (const std::string& record : zip_ ? zip_->getAllRecords() : std::vector<std::string>()) {
      if (record.starts_with(kModels) && record.size() > kModels.size())
        names.insert(
            record.substr(kModels.size(), record.find('/', kModels.size()) - kModels.size()));
    }
    if (zip_) return names;
    for (const fs::path& folder : fs::directory_iterator(path_ / kModels))
      names.insert(folder.filename());
    return names;
  }

  bool has(const std::string& name) {
    return zip_ ? zip_->hasRecord(name) : fs::exists(path_ / name);
  }

  std::string read(const std::string& name) {
    if (!zip_) return detail::read_file(path_ / name, detail::kLargestTensorFile);
    const auto [data, size] = zip_->getRecord(name);
    return {static_cast<const char*>(data.get()), size};
  }

  static constexpr std::string_view kModels = "data/aotinductor/";

 private:
  fs::path path_;
  std::optional<caffe2::serialize::PyTorchStreamReader> zip_;
};

std::string model_to_run(const ModelArguments& arguments, const std::set<std::string>& names) {
  const bool chosen = arguments.method != ModelArguments().method;
  if (names.contains(arguments.method)) return arguments.method;
  if (!chosen && names.size() == 1) return *names.begin();
  if (!chosen && names.contains("model")) return "model";
  inputs::refuse(arguments.path,
                 fmt::format("choose one of its models with --method: {}", fmt::join(names, ", ")));
}

/// Gives the loader the weights that lie beside the code. They must outlive it.
std::unordered_map<std::string, at::Tensor> load_weights(Loader& loader, Contents& contents,
                                                         const std::string& model,
                                                         at::Device device) {
  std::unordered_map<std::string, at::Tensor> weights;
  const std::string list = fmt::format("{}{}/weights_config.json", Contents::kModels, model);
  if (!contents.has(list)) return weights;
  std::map<std::string, at::Tensor> files;
  detail::read_json(contents.read(list), "build it again", [&](const detail::Parsed& root) {
    for (const auto& [name, place] : root.items()) {
      const auto [file, shape, strides, offset] =
          place.get<std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>, int64_t>>();
      at::Tensor& whole = files[file];
      if (!whole.defined())
        whole = inputs::parse_saved(contents.read("data/weights/" + file))
                    .toTensor()
                    .detach()
                    .to(device);
      weights[name] = whole.as_strided(shape, strides, offset);
    }
  });
  if (!weights.empty())
    loader.load_constants(weights, /*use_inactive=*/false, /*check_full_update=*/true,
                          /*user_managed=*/true);
  return weights;
}

/// A package that is run without them reads through null pointers.
void require_weights(Loader& loader, const std::string& file) {
  const auto loaded = loader.get_runner()->extract_constants_map(/*use_inactive=*/false);
  for (const std::string& name : loader.get_constant_fqns()) {
    if (!loaded.contains(name)) {
      inputs::refuse(file, fmt::format("it does not hold its weights, such as {}; build it with "
                                       "them, or watch the program that loads them",
                                       name));
    }
  }
}

/// A package takes the tensors among a flat list of arguments, and does not say which those are.
/// Keywords keep their names.
std::vector<c10::Argument> parameters_of(Loader& loader) {
  const c10::TypePtr leaf =
      c10::UnionType::create({c10::TensorType::get(), c10::BoolType::get(), c10::IntType::get(),
                              c10::FloatType::get(), c10::StringType::get(), c10::NoneType::get()});
  std::vector<c10::Argument> parameters;
  const auto add = [&](const std::string& name, const detail::Parsed& spec) {
    const int count = leaves_in(spec);
    for (int i = 0; i < count; ++i)
      parameters.emplace_back(count == 1 ? name : fmt::format("{}_{}", name, i), leaf, std::nullopt,
                              c10::IValue());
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
  Contents contents(file);
  const std::string model = model_to_run(arguments, contents.models());
  // Without this, a package reads past the end of an input that is too small.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);  // NOLINT(concurrency-mt-unsafe): no thread yet
  std::shared_ptr<Loader> loader;
  try {
    loader = std::make_shared<Loader>(file, model);
  } catch (const std::exception& error) {
    inputs::refuse(file, fmt::format("this LibTorch cannot load it ({}); build it again with the "
                                     "same version, on a machine like this",
                                     detail::cause_of(error)));
  }
  auto metadata = loader->get_metadata();
  const std::string& device = metadata["AOTI_DEVICE_KEY"];
  if (arguments.device != ModelArguments().device && arguments.device != device)
    inputs::refuse(file, fmt::format("it was compiled for {}; leave out --device", device));
  const auto weights = load_weights(*loader, contents, model, at::Device(device));
  require_weights(*loader, file);
  const std::vector<c10::Argument> parameters = parameters_of(*loader);
  const std::string wrong_inputs = fmt::format(
      "it takes the tensors among ({}), not the inputs given; add each in order with --input FILE "
      "or --input 1x16:int64, and leave out numbers, which are compiled in",
      fmt::join(parameters | std::views::transform(&c10::Argument::name), ", "));
  std::vector<std::string> texts = arguments.inputs;
  for (const char* flag : {"true", "True", "false", "False"})
    std::ranges::replace(texts, flag, "None");
  at::manual_seed(arguments.seed);
  const auto bound = bind_inputs(parameters, texts);
  if (!bound) inputs::refuse(file, wrong_inputs);
  inputs::move_to(c10::ivalue::Tuple::create(*bound), at::Device(device));
  const auto call = [loader, weights, parameters, wrong_inputs, inputs = *bound] {
    detail::Tensors given;
    for (const c10::IValue& input : copy_inputs(parameters, inputs)) detail::gather(input, given);
    try {
      return run_telling_cause(*loader, given);
    } catch (const Error& error) {
      if (std::string_view(error.what()).find("vector size") != std::string_view::npos)
        throw Error(wrong_inputs);
      throw;
    }
  };
  return {.call = call};
}

}  // namespace halfwatch::cli
