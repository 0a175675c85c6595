#include "core/json_reader.h"

#include <fmt/format.h>

#include <algorithm>

namespace halfwatch::detail {
namespace {

constexpr size_t kDeepest = 32;
/// In our formats most values have a key, and the rest are short lists such as shapes. A value
/// takes up to 30 times as much memory as text, so a file of tiny ones is refused early.
constexpr size_t kFreeValues = size_t{1} << 20;
constexpr size_t kValuesPerKey = 8;
constexpr size_t kLeastBytesPerValue = 6;

/// The library's destructor allocates, which ends the process if memory has just run out.
void dismantle(Parsed& value) noexcept {
  if (!value.is_structured()) return;
  for (Parsed& part : value) dismantle(part);
  value.clear();
}

/// Builds a value from the parser's events, within the limits.
class Builder {
 public:
  Builder(std::string_view text, std::string_view advice) : text_(text), advice_(advice) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder() { dismantle(root); }

  bool null() { return add(nullptr), true; }
  bool boolean(bool value) { return add(value), true; }
  bool number_integer(int64_t value) { return add(value), true; }
  bool number_unsigned(uint64_t value) { return add(value), true; }
  bool number_float(double value, const std::string& /*text*/) { return add(value), true; }
  bool string(std::string& value) { return add(std::move(value)), true; }
  static bool binary(Parsed::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(Parsed::value_t::object); }
  bool start_array(size_t /*size*/) { return open(Parsed::value_t::array); }
  bool end_object() { return open_.pop_back(), true; }
  bool end_array() { return open_.pop_back(), true; }

  bool key(std::string& name) {
    ++keys_;
    member_ = &(*open_.back())[name];
    dismantle(*member_);  // a key may come twice
    return true;
  }

  [[noreturn]] bool parse_error(size_t byte, const std::string& /*token*/,
                                const Parsed::exception& error) const {
    if (dynamic_cast<const Parsed::out_of_range*>(&error) != nullptr)
      throw Error("a number in it is out of range");
    if (byte > text_.size()) throw Error("it is truncated; save it again");
    const auto line = 1 + std::ranges::count(text_.substr(0, byte - 1), '\n');
    throw Error(fmt::format("it is not valid JSON at line {}; {}", line, advice_));
  }

  Parsed root;

 private:
  Parsed& add(Parsed value) {
    if (++values_ >
        kFreeValues + std::min(kValuesPerKey * keys_, text_.size() / kLeastBytesPerValue))
      throw Error(fmt::format("it holds over a million tiny values; {}", advice_));
    if (open_.empty()) return root = std::move(value);
    if (open_.back()->is_array()) return open_.back()->emplace_back(std::move(value));
    return *member_ = std::move(value);
  }

  bool open(Parsed::value_t type) {
    if (open_.size() == kDeepest)
      throw Error(fmt::format("it is nested deeper than the limit of {}", kDeepest));
    open_.push_back(&add(type));
    return true;
  }

  std::string_view text_;
  std::string_view advice_;
  std::vector<Parsed*> open_;
  Parsed* member_ = nullptr;
  size_t keys_ = 0;
  size_t values_ = 0;
};

}  // namespace

void read_json(std::string_view text, std::string_view advice,
               const std::function<void(const Parsed&)>& read) {
  try {
    Builder builder(text, advice);
    Parsed::sax_parse(text, &builder);
    read(builder.root);
  } catch (const std::bad_alloc&) {
    throw Error("there is not enough memory to read it");
  }
}

}  // namespace halfwatch::detail
