// NumPy's .npy and .npz files, as numpy.lib.format describes them.

#include <fmt/format.h>
#include <zip.h>

#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <regex>

#include "core/files.h"
#include "inputs/arrays.h"
#include "inputs/bytes.h"
#include "inputs/made_up.h"

namespace halfwatch::inputs {
namespace {

/// That of an array with 64 dimensions fits. A regular expression recurses over its text.
constexpr size_t kLongestHeader = 2048;
constexpr const char* kTruncated = "it is truncated; copy it again";

using Dtype = std::pair<std::string_view, at::ScalarType>;
constexpr auto kNumpyDtypes = std::to_array<Dtype>({{"b1", at::kBool},
                                                    {"i1", at::kChar},
                                                    {"i2", at::kShort},
                                                    {"i4", at::kInt},
                                                    {"i8", at::kLong},
                                                    {"u1", at::kByte},
                                                    {"u2", at::kUInt16},
                                                    {"u4", at::kUInt32},
                                                    {"u8", at::kUInt64},
                                                    {"f2", at::kHalf},
                                                    {"f4", at::kFloat},
                                                    {"f8", at::kDouble},
                                                    {"f16", at::kDouble},
                                                    {"c8", at::kComplexFloat},
                                                    {"c16", at::kComplexDouble}});

/// Takes the header, a Python dict as text, off the start of the file.
std::string take_header(std::string_view& bytes) {
  if (!bytes.starts_with("\x93NUMPY")) throw Error("it is not a NumPy array");
  if (bytes.size() < 12) throw Error(kTruncated);
  const int version = static_cast<unsigned char>(bytes[6]);
  if (version < 1 || version > 3)
    throw Error(fmt::format("it has version {} of the .npy format; 1 to 3 are known", version));
  const size_t start = version == 1 ? 10 : 12;
  const size_t size = little_endian(bytes.substr(8, start - 8));
  if (size > bytes.size() - start) throw Error(kTruncated);
  const std::string_view header = bytes.substr(start, size);
  bytes.remove_prefix(start + size);
  return std::string(
      header.substr(0, std::min(header.find_last_not_of(" \n") + 1, kLongestHeader)));
}

std::string value_in(const std::string& header, const char* key, const std::regex& pattern) {
  std::smatch match;
  if (!std::regex_search(header, match, pattern))
    throw Error(fmt::format("its header is damaged: it has no valid '{}'", key));
  return match[1];
}

std::vector<int64_t> shape_in(const std::string& header) {
  static const std::regex tuple(
      R"(['"]shape['"] *: *\(((?: *\d{1,18}L? *,)* *(?:\d{1,18}L? *)?)\))");
  static const std::regex number(R"(\d+)");
  const std::string sizes = value_in(header, "shape", tuple);
  std::vector<int64_t> shape;
  for (std::sregex_iterator size(sizes.begin(), sizes.end(), number), end; size != end; ++size)
    shape.push_back(std::stoll(size->str()));
  return shape;
}

const Dtype& dtype_of(std::string_view code) {
  const auto* found = std::ranges::find(kNumpyDtypes, code.substr(1), &Dtype::first);
  if (found != kNumpyDtypes.end() && code.find_first_of("<>|=") == 0) return *found;
  if (code.substr(1) == "V2")
    throw Error("it holds raw 2-byte items, as bfloat16 is saved; save it as float32");
  const char kind = code.size() > 1 ? code[1] : '?';
  const char* what = kind == 'O'                  ? "Python objects"
                     : kind == 'U' || kind == 'S' ? "text"
                                                  : "no plain numbers";
  throw Error(fmt::format("it holds {} (dtype '{}'); save an array of numbers", what, code));
}

std::string from_long_doubles(std::string_view bytes) {
  std::string doubles(bytes.size() / 2, '\0');
  for (size_t i = 0; i < bytes.size() / 16; ++i) {
    long double wide = 0;
    std::memcpy(&wide, &bytes[16 * i], sizeof wide);
    const auto narrow = static_cast<double>(wide);
    std::memcpy(&doubles[8 * i], &narrow, sizeof narrow);
  }
  return doubles;
}

template <class T, auto Free>
using Owned = std::unique_ptr<T, decltype([](T* pointer) { Free(pointer); })>;
using Archive = Owned<zip_t, zip_discard>;
using Member = Owned<zip_file_t, zip_fclose>;

Archive open_archive(std::string_view bytes) {
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr);
  if (source == nullptr) throw std::bad_alloc();
  Archive archive(zip_open_from_source(source, ZIP_RDONLY, nullptr));
  if (archive) return archive;
  zip_source_free(source);
  throw Error("it is a truncated or damaged zip archive; copy it again");
}

/// Reads to its end, where the checksum is tested.
std::string read_member(zip_t* archive, zip_uint64_t index, int64_t& room) {
  const Member member(zip_fopen_index(archive, index, 0));
  if (!member) throw Error(zip_strerror(archive));
  std::string bytes;
  std::array<char, 16384> block{};
  while (const zip_int64_t count = zip_fread(member.get(), block.data(), block.size())) {
    if (count < 0) throw Error(fmt::format("it is damaged: {}", zip_file_strerror(member.get())));
    room -= count;
    if (room < 0) {
      throw Error(fmt::format("it unpacks to more than the limit of {} MiB",
                              detail::kLargestTensorFile >> 20));
    }
    bytes.append(block.data(), count);
  }
  return bytes;
}

}  // namespace

at::Tensor parse_npy(std::string_view bytes) {
  static const std::regex records(R"(['"]descr['"] *: *\[)");
  static const std::regex descr(R"(['"]descr['"] *: *['"]([^'"]{1,32})['"])");
  static const std::regex order(R"(['"]fortran_order['"] *: *(True|False))");
  const std::string header = take_header(bytes);
  if (std::regex_search(header, records))
    throw Error("it holds records with named fields; save each field as an array");
  const std::string code = value_in(header, "descr", descr);
  const auto& [name, dtype] = dtype_of(code);
  const bool by_columns = value_in(header, "fortran_order", order) == "True";
  std::vector<int64_t> shape = shape_in(header);
  const int64_t item_size = number_in<int64_t>(name.substr(1)).value();
  const auto size = static_cast<size_t>(bytes_of(shape, item_size));
  if (bytes.size() < size)
    throw Error(fmt::format("it is truncated, with {} of {} bytes of data", bytes.size(), size));
  if (bytes.size() > size)
    throw Error("it goes on after its array; for several arrays use numpy.savez");

  std::string converted;
  if (code[0] == (std::endian::native == std::endian::little ? '>' : '<')) {
    const int64_t part = name[0] == 'c' ? item_size / 2 : item_size;
    converted = bytes;
    for (auto item = converted.begin(); item != converted.end(); item += part)
      std::reverse(item, item + part);
    bytes = converted;
  }
  if (name == "f16") bytes = converted = from_long_doubles(bytes);
  if (!by_columns) return tensor_of(bytes, shape, dtype);
  std::ranges::reverse(shape);
  std::vector<int64_t> dimensions(shape.size());
  std::iota(dimensions.rbegin(), dimensions.rend(), 0);
  return tensor_of(bytes, shape, dtype).permute(dimensions).contiguous();
}

bool is_npz(std::string_view head) {
  constexpr size_t kNameSize = 26;
  constexpr size_t kName = 30;
  if (head.starts_with("PK\x05\x06")) return true;  // an empty archive
  return head.starts_with("PK\x03\x04") && head.size() > kName &&
         head.substr(kName, little_endian(head.substr(kNameSize, 2))).ends_with(".npy");
}

NamedTensors parse_npz(std::string_view bytes) {
  const Archive archive = open_archive(bytes);
  NamedTensors tensors;
  int64_t room = detail::kLargestTensorFile;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    const char* const file = zip_get_name(archive.get(), i, 0);
    std::string name = file != nullptr ? file : "";
    if (name.ends_with(".npy")) name.resize(name.size() - 4);
    try {
      tensors.emplace_back(name, parse_npy(read_member(archive.get(), i, room)));
    } catch (const Error& error) {
      throw Error(fmt::format("array '{}': {}", name, error.what()));
    }
  }
  return tensors;
}

}  // namespace halfwatch::inputs
