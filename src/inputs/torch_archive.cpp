#include "inputs/torch_archive.h"

#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/unpickler.h>

#include <fstream>
#include <sstream>

#include "core/files.h"
#include "core/name.h"
#include "inputs/pickle.h"

namespace halfwatch::inputs {

namespace {

namespace fs = std::filesystem;
using c10::IValue;

/// Undoes what with_plain_dicts made of the dicts that had attributes.
IValue without_attributes(const IValue& value, int depth = 0) {
  constexpr int kDeepest = 64;
  if (depth > kDeepest) throw Error("it holds a container that holds itself");
  if (value.isTuple()) {
    std::vector<IValue> items = value.toTupleRef().elements().vec();
    if (items.size() == 3 && items[2].isString() && items[2].toStringRef() == kAttributesMark)
      return without_attributes(items[0], depth + 1);
    for (IValue& item : items) item = without_attributes(item, depth + 1);
    return c10::ivalue::Tuple::create(std::move(items));
  }
  if (value.isList()) {
    const c10::impl::GenericList list = value.toList();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, without_attributes(list[i], depth + 1));
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict())
      item.setValue(without_attributes(item.value(), depth + 1));
  }
  return value;
}

c10::StrongTypePtr refuse_class(const c10::QualifiedName& name) {
  throw Error(fmt::format(
      "it holds a {}, which only Python reads; save tensors and numbers in plain tuples, lists and "
      "dicts, as dict(x) or tuple(x) gives them",
      name.qualifiedName().starts_with("numpy.") ? "NumPy value" : name.qualifiedName()));
}

IValue unpickle(caffe2::serialize::PyTorchStreamReader& archive) {
  const auto [data, size] = archive.getRecord("data.pkl");
  const std::string pickle = with_plain_dicts({static_cast<const char*>(data.get()), size});
  size_t position = 0;
  torch::jit::Unpickler unpickler(
      [&](char* buffer, size_t most) {
        const size_t count = pickle.copy(buffer, most, position);
        position += count;
        return count;
      },
      refuse_class, /*obj_loader=*/nullptr,
      [&](const std::string& name) { return std::get<0>(archive.getRecord("data/" + name)); },
      at::Device(at::kCPU));
  unpickler.set_version(archive.version());
  return without_attributes(unpickler.parse_ivalue());
}

}  // namespace

void refuse(const std::string& file, std::string_view why) {
  throw Error(fmt::format("{}: {}", file, why));
}

std::vector<std::string> records_of(const std::string& file, std::string_view advice) {
  std::error_code error;
  if (!fs::is_regular_file(file, error))
    refuse(file, fs::exists(file, error) ? "it is not a file" : "there is no such file");
  std::string head(32, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream) refuse(file, "cannot read it: " + std::generic_category().message(errno));
  head.resize(stream.readsome(head.data(), std::ssize(head)));
  constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (head.find(kLegacyMagic) != std::string::npos) {
    refuse(file, fmt::format("it is in torch.save's legacy format, which only Python reads; load "
                             "it there and {}, in the default zip format",
                             advice));
  }
  if (!head.starts_with("PK")) {
    const std::string_view content = head.empty() ? "empty" : detail::guess_content(head);
    refuse(file, fmt::format("it is {}; {}", content.empty() ? "not a file from torch" : content,
                             advice));
  }
  try {
    return caffe2::serialize::PyTorchStreamReader(file).getAllRecords();
  } catch (const std::exception& thrown) {
    if (std::string_view(thrown.what()).find("maximum supported version") != std::string::npos) {
      refuse(file, "it was saved by a newer torch; build halfwatch against that version");
    }
    refuse(file, fmt::format(
                     "it is truncated, or a zip archive that is not torch's; copy it again, or {}",
                     advice));
  }
}

IValue parse_saved(const std::string& bytes) {
  std::istringstream stream(bytes);
  caffe2::serialize::PyTorchStreamReader archive(&stream);
  return unpickle(archive);
}

IValue read_saved(const std::string& file) {
  constexpr std::string_view kAdvice =
      "give a tensor, or a tuple or dict of them, from torch.save, or a .npy, .npz or safetensors "
      "file";
  detail::check_size(file, detail::kLargestTensorFile);
  const std::vector<std::string> records = records_of(file, kAdvice);
  if (std::ranges::count(records, "constants.pkl") + std::ranges::count(records, "archive_format"))
    refuse(file, fmt::format("it is a model; {}", kAdvice));
  try {
    caffe2::serialize::PyTorchStreamReader archive(file);
    return unpickle(archive);
  } catch (const Error& error) {
    refuse(file, error.what());
  } catch (const std::exception& error) {
    refuse(file, fmt::format("LibTorch cannot read it: {}", detail::first_line(error.what())));
  }
}

}  // namespace halfwatch::inputs
