#include "inputs/pickle.h"

#include <fmt/format.h>
#include <halfwatch/error.h>

#include <algorithm>
#include <set>

#include "inputs/bytes.h"

namespace halfwatch::inputs {
namespace {

// The opcodes of protocol 2 that matter here, as Python's pickletools names them.
constexpr char kProto = '\x80';
constexpr char kStop = '.';
constexpr char kGlobal = 'c';
constexpr char kBuild = 'b';
constexpr char kEmptyDict = '}';
constexpr char kBinUnicode = 'X';
constexpr char kLong1 = '\x8a';
constexpr char kTuple3 = '\x87';
constexpr std::string_view kPuts = "qr";
constexpr std::string_view kGets = "hj";
constexpr std::string_view kOrderedDict = "ccollections\nOrderedDict\n";
constexpr std::string_view kCallWithNoArguments = ")R";

bool is_one_of(std::string_view opcodes, char opcode) {
  return opcodes.find(opcode) != std::string_view::npos;
}

/// Takes the first instruction off the pickle: its opcode and its argument.
std::string_view take_instruction(std::string_view& pickle) {
  if (pickle.empty()) throw Error("its pickle is truncated");
  const char opcode = pickle[0];
  size_t size = 1;
  if (is_one_of("\x80Kqh", opcode)) {
    size = 2;
  } else if (opcode == 'M') {
    size = 3;
  } else if (is_one_of("Jrj", opcode)) {
    size = 5;
  } else if (opcode == 'G') {
    size = 9;
  } else if (opcode == kBinUnicode) {
    size = 5 + little_endian(pickle.substr(1, 4));
  } else if (opcode == kLong1) {
    size = 2 + little_endian(pickle.substr(1, 1));
  } else if (opcode == kGlobal) {
    const size_t middle = std::min(pickle.find('\n'), pickle.size());
    size = std::min(pickle.find('\n', middle + 1), pickle.size()) + 1;
  } else if (!is_one_of(".()]}tNQRabdelsu\x81\x85\x86\x87\x88\x89", opcode)) {
    throw Error(fmt::format("its pickle is damaged: {:#04x} is no opcode that torch.save writes",
                            static_cast<unsigned char>(opcode)));
  }
  if (size > pickle.size()) throw Error("its pickle is truncated");
  const std::string_view instruction = pickle.substr(0, size);
  pickle.remove_prefix(size);
  return instruction;
}

}  // namespace

std::string with_plain_dicts(std::string_view pickle) {
  std::string plain;
  std::set<uint64_t> remembered;  // the places in the memo that hold the class OrderedDict
  for (char opcode = 0; opcode != kStop;) {
    const std::string_view instruction = take_instruction(pickle);
    const std::string_view argument = instruction.substr(1);
    opcode = instruction[0];
    if (opcode == kProto && argument[0] != 2) {
      throw Error(
          fmt::format("it was saved with pickle_protocol={}; LibTorch reads only the default, 2",
                      little_endian(argument)));
    }
    if (instruction == kOrderedDict ||
        (is_one_of(kGets, opcode) && remembered.contains(little_endian(argument)))) {
      if (!pickle.empty() && is_one_of(kPuts, pickle[0]))
        remembered.insert(little_endian(take_instruction(pickle).substr(1)));
      if (!pickle.starts_with(kCallWithNoArguments))
        throw Error("it holds the class OrderedDict, or one that Python 2 saved");
      pickle.remove_prefix(kCallWithNoArguments.size());
      plain += kEmptyDict;
    } else if (opcode == kBuild) {
      plain += {kBinUnicode, static_cast<char>(kAttributesMark.size()), 0, 0, 0};
      plain.append(kAttributesMark) += kTuple3;
    } else {
      plain += instruction;
    }
  }
  return plain;
}

}  // namespace halfwatch::inputs
