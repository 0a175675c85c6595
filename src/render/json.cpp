// The report format; docs/reference.md describes it. Each struct lists its members once, for both
// reading and writing.

#include "render/json.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/data.h"

namespace halfwatch {
namespace detail {
namespace {

constexpr int kVersion = 1;
/// The keys that a report may lack.
constexpr auto kOptional = std::to_array<std::string_view>(
    {"evidence", "callers", "module", "true_max", "idle_rules", "step", "history", "unsampled",
     "unexplained", "not_reproduced"});

template <class S, class T>
concept Is = std::is_same_v<std::remove_const_t<S>, T>;

void members(Is<Stats> auto& s, auto&& f) {
  f("numel", s.numel), f("nan", s.nan), f("pos_inf", s.pos_inf), f("neg_inf", s.neg_inf);
  f("zeros", s.zeros), f("min", s.min), f("max", s.max), f("min_abs", s.min_abs);
}
void members(Is<TensorSummary> auto& s, auto&& f) {
  f("dtype", s.dtype), f("shape", s.shape), f("stats", s.stats), f("name", s.name),
      f("from", s.from);
}
void members(Is<OpRecord> auto& s, auto&& f) {
  f("index", s.index), f("op", s.op), f("scope", s.scope), f("outputs", s.outputs);
}
void members(Is<Finding> auto& s, auto&& f) {
  f("kind", s.kind), f("op", s.op), f("scope", s.scope), f("index", s.index), f("source", s.source);
  f("reason", s.reason), f("consequence", s.consequence), f("remedy", s.remedy),
      f("count", s.count);
  f("received", s.received), f("rank", s.rank), f("label", s.label), f("capture", s.capture);
  f("operands", s.operands), f("outputs", s.outputs), f("before", s.before), f("trail", s.trail);
  f("evidence", s.evidence), f("callers", s.callers), f("module", s.module);
  f("true_max", s.true_max), f("step", s.step);
}
void members(Is<Site> auto& s, auto&& f) {
  f("scope", s.scope), f("op", s.op), f("dtype", s.dtype), f("calls", s.calls), f("stats", s.stats);
  f("headroom", s.headroom);
}
void members(Is<Unobserved> auto& s, auto&& f) {
  f("op", s.op), f("reason", s.reason), f("count", s.count);
}
void members(Is<Counts> auto& s, auto&& f) {
  f("ops", s.ops), f("observed", s.observed), f("excluded", s.excluded),
      f("dropped_ops", s.dropped_ops);
  f("dropped_findings", s.dropped_findings), f("dropped_notes", s.dropped_notes),
      f("dropped_sites", s.dropped_sites);
  f("unsampled", s.unsampled), f("unexplained", s.unexplained);
  f("not_reproduced", s.not_reproduced);
}
void members(Is<HistoryData::Row> auto& s, auto&& f) {
  f("scope", s.scope), f("op", s.op), f("headroom", s.headroom);
}
void members(Is<HistoryData> auto& s, auto&& f) { f("steps", s.steps), f("rows", s.rows); }
void members(Is<ReportData> auto& s, auto&& f) {
  f("label", s.label), f("rank", s.rank), f("target", s.target),
      f("allow_unobserved", s.allow_unobserved);
  f("counts", s.counts), f("findings", s.findings), f("notes", s.notes),
      f("unobserved", s.unobserved);
  f("warnings", s.warnings), f("idle_rules", s.idle_rules), f("sites", s.sites), f("ops", s.ops);
  f("history", s.history);
}

template <class T, template <class...> class Template>
constexpr bool kIsA = false;
template <template <class...> class Template, class... Parts>
constexpr bool kIsA<Template<Parts...>, Template> = true;

template <class T>
Json write(const T& value) {
  if constexpr (std::is_same_v<T, double>) {
    if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
    return std::isnan(value) ? Json() : Json(value);
  } else if constexpr (std::is_same_v<T, Kind>) {
    return to_string(value);
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return value;
  } else if constexpr (kIsA<T, std::optional>) {
    return value ? write(*value) : Json();
  } else if constexpr (kIsA<T, Lazy>) {
    return write(value.get());
  } else if constexpr (kIsA<T, std::vector>) {
    Json array = Json::array();
    for (const auto& item : value) array.push_back(write(item));
    return array;
  } else {
    Json object = Json::object();
    members(value,
            [&](const char* key, const auto& member) { object.emplace(key, write(member)); });
    return object;
  }
}

template <class T>
void read(const Parsed& json, const char* key, T& value) {
  const auto require = [&](bool right) {
    if (!right) throw Error(std::string("the report is damaged: '") + key + "' has the wrong type");
  };
  if constexpr (std::is_same_v<T, double>) {
    require(json.is_number() || json.is_null() || json == "inf" || json == "-inf");
    const double special = json.is_null() ? std::nan("") : json == "inf" ? HUGE_VAL : -HUGE_VAL;
    value = json.is_number() ? json.get<double>() : special;
  } else if constexpr (std::is_same_v<T, Kind>) {
    require(json.is_string());
    value = kind_named(json.get<std::string>());
  } else if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
    require(std::is_same_v<T, bool> ? json.is_boolean() : json.is_string());
    value = json.get<T>();
  } else if constexpr (std::is_integral_v<T>) {  // some editors write 3 as 3.0
    const double size = json.is_number() ? json.get<double>() : -1;
    require(size >= 0 && size == std::floor(size) &&
            size < static_cast<double>(std::numeric_limits<T>::max()));
    value = json.get<T>();
  } else if constexpr (kIsA<T, std::optional>) {
    if (!json.is_null()) read(json, key, value.emplace());
  } else if constexpr (kIsA<T, Lazy>) {
    std::remove_cvref_t<decltype(value.get())> inner;
    read(json, key, inner);
    value = T(std::move(inner));
  } else if constexpr (kIsA<T, std::vector>) {
    require(json.is_array());
    for (const Parsed& item : json) read(item, key, value.emplace_back());
  } else {
    require(json.is_object());
    members(value, [&](const char* name, auto& member) {
      const auto found = json.find(name);
      if (found == json.end() && std::ranges::count(kOptional, name) > 0) return;
      if (found == json.end())
        throw Error(std::string("the report is damaged: '") + name + "' is missing");
      read(*found, name, member);
    });
  }
}

void check_shape(const HistoryData& history) {
  constexpr int64_t kLastStep = int64_t{1} << 53;  // a double can tell it from the one before
  const std::vector<int64_t>& steps = history.steps;
  const auto fits = [&](const HistoryData::Row& row) {
    return row.headroom.size() == steps.size();
  };
  if (std::ranges::adjacent_find(steps, std::greater_equal()) != steps.end() ||
      (!steps.empty() && steps.back() > kLastStep) || !std::ranges::all_of(history.rows, fits))
    throw Error("the report is damaged: the rows of 'history' do not fit its steps");
}

}  // namespace

Json json_of(const std::vector<Site>& sites) { return write(sites); }

}  // namespace detail

std::string Report::to_json() const {
  detail::Json document = detail::new_document("report", detail::kVersion);
  document["ok"] = ok();
  detail::members(
      *data_, [&](const char* key, const auto& member) { document[key] = detail::write(member); });
  return detail::write_document(document, -1);
}

Report Report::from_json(std::string_view json) {
  detail::ReportData data;
  detail::read_document(json, "report", detail::kVersion, [&](const detail::Parsed& document) {
    detail::ReportData read;
    detail::read(document, "report", read);
    detail::check_shape(read.history.get());
    data = std::move(read);
  });
  return detail::seal(std::move(data));
}

}  // namespace halfwatch
