// A capture is a torch.save dictionary of plain values and tensors. See docs/reference.md.

#include "watch/capture.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <halfwatch/capture.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <mutex>

#include "core/files.h"
#include "core/fork_safe.h"
#include "core/summary.h"
#include "render/words.h"
#include "scan/tensor.h"
#include "shadow/elements.h"
#include "shadow/replay.h"
#include "torch_private/no_hook.h"
#include "trace/keep.h"
#include "watch/report_builder.h"

namespace halfwatch {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormat = "halfwatch.capture";
constexpr int64_t kVersion = 1;
constexpr const char* kExtension = ".hwcapture";

std::vector<char> encode(const Report& report, const Snapshot* snapshot) {
  c10::impl::GenericDict capture(c10::StringType::get(), c10::AnyType::get());
  capture.insert("format", kFormat);
  capture.insert("version", kVersion);
  capture.insert("report", report.to_json());
  if (snapshot != nullptr) {
    std::vector<c10::IValue> args = snapshot->args;
    for (c10::IValue& arg : args) {  // numbers that Python wrapped in tensors are saved as numbers
      if (arg.isTensor() && arg.toTensor().defined() && is_wrapped_number(arg.toTensor()))
        arg = arg.toTensor().item();
    }
    std::vector<c10::IValue> spoiled;
    spoiled.reserve(snapshot->outputs.size());
    for (const Stats& stats : snapshot->outputs) {
      spoiled.emplace_back(c10::ivalue::Tuple::create(non_finite(stats) > 0, stats.zeros > 0));
    }
    capture.insert("op", snapshot->op->name);
    capture.insert("overload", snapshot->op->handle.value().operator_name().overload_name);
    capture.insert("args", c10::ivalue::Tuple::create(std::move(args)));
    capture.insert("outputs", c10::ivalue::Tuple::create(std::move(spoiled)));
    capture.insert("autocast", snapshot->autocast ? dtype_name(*snapshot->autocast) : "");
  }
  return torch::jit::pickle_save(capture);
}

int64_t bytes_in(const fs::path& folder) {
  int64_t used = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::error_code gone;
    const uintmax_t size = entry.path().extension() == kExtension ? entry.file_size(gone) : 0;
    if (!gone) used += static_cast<int64_t>(size);
  }
  return used;
}

/// Unpickling forgets the element types of lists, and that a number stood for a tensor.
c10::IValue as_declared(const c10::IValue& value, const c10::TypePtr& declared) {
  if (const auto optional = declared->cast<c10::OptionalType>()) {
    return value.isNone() ? value : as_declared(value, optional->getElementType());
  }
  if (const auto list_type = declared->cast<c10::ListType>()) {
    c10::impl::GenericList list(list_type->getElementType());
    for (const c10::IValue& item : value.toListRef())
      list.push_back(as_declared(item, list_type->getElementType()));
    return list;
  }
  if (declared->kind() != c10::TensorType::Kind || !value.isScalar()) return value;
  const at::Tensor wrapped = c10::scalar_to_tensor(value.toScalar());
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

/// Runs the op as it was run, under autocast if it was.
std::vector<at::Tensor> call_narrow(const Op& op, const std::vector<c10::IValue>& args,
                                    const std::string& autocast) {
  struct Restore {
    at::ScalarType dtype = at::autocast::get_autocast_dtype(at::kCPU);
    ~Restore() { at::autocast::set_autocast_dtype(at::kCPU, dtype); }
  };
  const Restore restore;
  const NoHookGuard no_hook;  // puts the dispatch keys back, autocast's among them
  if (!autocast.empty()) {
    at::autocast::set_autocast_dtype(at::kCPU, autocast == "fp16" ? at::kHalf : at::kBFloat16);
    at::autocast::set_autocast_enabled(at::kCPU, true);
  }
  return op.model->run(op, args);
}

template <class Run>
void summarise(const Run& run, std::vector<TensorSummary>& summaries, std::string& error) {
  try {
    for (const at::Tensor& output : run()) {
      if (is_exact(output) || output.numel() == 0) continue;
      summaries.push_back(
          {dtype_name(output.scalar_type()), output.sizes().vec(), stats(output), {}, {}});
    }
  } catch (const std::exception& thrown) {
    error = first_line(thrown.what());
  }
}

Replay run_again(const c10::impl::GenericDict& capture) {
  Replay replay{.report = Report::from_json(capture.at("report").toStringRef()),
                .op = {},
                .narrow = {},
                .wide = {},
                .narrow_error = {},
                .wide_error = {}};
  if (!capture.contains("op")) {
    throw Error(
        fmt::format("it holds no operands, only this report:\n{}", replay.report.to_text()));
  }
  replay.op = capture.at("op").toStringRef();
  const auto handle =
      c10::Dispatcher::singleton().findSchema({replay.op, capture.at("overload").toStringRef()});
  if (!handle)
    throw Error(
        fmt::format("this process has no op {}: load the library that defines it", replay.op));
  const Op& declared = classify(*handle);
  const auto& saved = capture.at("args").toTupleRef().elements();
  if (saved.size() != declared.parameters.size()) {
    throw Error(fmt::format(
        "{} takes other arguments in this LibTorch: use the version that made the capture",
        declared.name));
  }
  if (declared.is(kUnrepeatable | kCollective))
    throw Error(fmt::format("{} has side effects, and is not run again", declared.name));
  std::vector<c10::IValue> args;
  args.reserve(saved.size());
  for (size_t i = 0; i < saved.size(); ++i)
    args.push_back(as_declared(saved[i], handle->schema().arguments()[i].type()));
  const Op& op = declared.as_called(args);

  summarise(
      [&] {
        const auto wide = widen(op, args, at::kDouble, kLargestTensorFile * 8,
                                [](const at::Tensor& operand) { return operand; });
        if (!wide) throw Error("this op cannot be run in fp64");
        return op.model->run(op, *wide);
      },
      replay.wide, replay.wide_error);
  summarise([&] { return call_narrow(op, args, capture.at("autocast").toStringRef()); },
            replay.narrow, replay.narrow_error);

  const auto& outputs = capture.at("outputs").toTupleRef().elements();
  replay.reproduced =
      outputs.empty() ? !replay.narrow_error.empty() : replay.narrow.size() == outputs.size();
  for (size_t i = 0; replay.reproduced && i < outputs.size(); ++i) {
    const Stats& stats = replay.narrow[i].stats.value();
    const auto& was = outputs[i].toTupleRef().elements();
    replay.reproduced =
        was.at(0).toBool() ? non_finite(stats) > 0 : was.at(1).toBool() == (stats.zeros > 0);
  }
  return replay;
}

}  // namespace

std::shared_ptr<const Snapshot> take_snapshot(const Step& step, int64_t budget) {
  if (step.opaque || !step.op->handle) return nullptr;
  const NoHookGuard no_hook;
  Snapshot snapshot{step.op, {}, step.autocast, {}};
  snapshot.args = arguments_with(step, [&](const Value* input, const at::Tensor& given, size_t) {
    const at::Tensor tensor = input != nullptr ? intact(step, *input) : given;
    budget = tensor.defined() ? budget - static_cast<int64_t>(tensor.nbytes()) : -1;
    if (budget < 0) return given;
    if (input == nullptr) return at::zeros(given.sizes(), given.scalar_type());
    const at::Tensor copy = tensor.is_cpu() ? tensor.clone() : on_host(tensor);
    if (!copy.defined()) budget = -1;
    return copy;
  });
  for (c10::IValue& arg : snapshot.args) {
    if (arg.isDevice()) arg = at::Device(at::kCPU);
    if (arg.isGenerator()) arg = c10::IValue();
  }
  for (const Value& output : step.float_outputs())
    snapshot.outputs.push_back(output.ticket.stats.value_or(Stats()));
  return budget < 0 ? nullptr : std::make_shared<Snapshot>(std::move(snapshot));
}

std::string save_capture(const Options& options, const Report& report, const Snapshot* snapshot,
                         ReportBuilder& builder) {
  const NoHookGuard no_hook;
  const bool operands = snapshot != nullptr;
  std::vector<char> bytes = encode(report, snapshot);
  if (!operands)
    builder.warn(
        "a capture has no operands: they were too large, unreadable or already overwritten");

  // Two requests must not both take the last of the budget.
  const std::scoped_lock lock(fork_safe_mutex<Snapshot>());
  static int64_t serial = 0;
  if (fs::create_directories(options.capture_dir))
    fs::permissions(options.capture_dir, fs::perms::owner_all);
  const int64_t room = options.capture_bytes - bytes_in(options.capture_dir);
  if (operands && std::ssize(bytes) > room) {
    bytes = encode(report, nullptr);
    builder.warn("a capture has no operands: they would pass capture_bytes");
  }
  if (std::ssize(bytes) > room) {
    throw Error(fmt::format("{} has reached capture_bytes ({})", options.capture_dir.string(),
                            options.capture_bytes));
  }
  const auto now =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
  const fs::path path =
      options.capture_dir / fmt::format("{}-{}-{}{}", now, getpid(), serial++, kExtension);
  write_private_file(path, {bytes.data(), bytes.size()});
  return path.string();
}

}  // namespace detail

Replay replay(const std::filesystem::path& capture) {
  const detail::NoHookGuard no_hook;
  const std::string bytes = detail::read_file(capture, detail::kLargestTensorFile);
  try {
    c10::IValue value;
    try {
      // pickle_load reads past the end of a buffer that is not a whole archive; this reader throws.
      const caffe2::serialize::PyTorchStreamReader whole(capture.string());
      value = torch::jit::pickle_load(std::vector<char>(bytes.begin(), bytes.end()));
    } catch (const std::exception&) {
      throw Error("it is truncated, or not a halfwatch capture (*.hwcapture)");
    }
    if (!value.isGenericDict() || !value.toGenericDict().contains("format") ||
        value.toGenericDict().at("format") != c10::IValue(detail::kFormat)) {
      throw Error("it is not a halfwatch capture (*.hwcapture)");
    }
    detail::check_version("capture", value.toGenericDict().at("version").toInt(), detail::kVersion);
    return detail::run_again(value.toGenericDict());
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", capture.string(), error.what()));
  } catch (const std::exception& error) {
    throw Error(fmt::format("{}: the capture is damaged: {}", capture.string(),
                            detail::first_line(error.what())));
  }
}

}  // namespace halfwatch
