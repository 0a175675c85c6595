#include "verdict/ledger.h"

#include <fmt/format.h>

#include <algorithm>

#include "verdict/capture.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kOpsBefore = 4;

using Origins = std::vector<std::shared_ptr<Origin>>;

/// Returns whether the origin is new to the list. A full list drops its latest.
bool add(Origins& list, const std::shared_ptr<Origin>& origin, int64_t capacity, int64_t& dropped) {
  const Finding& finding = origin->finding;
  const auto same = std::ranges::find_if(list, [&](const auto& other) {
    return other->finding.kind == finding.kind && other->finding.op == finding.op &&
           text_of(other->scope) == text_of(origin->scope);
  });
  const bool repeated = same != list.end();
  if (repeated) {
    if ((*same)->finding.index <= finding.index) return ++(*same)->finding.count, false;
    origin->finding.count += (*same)->finding.count;
    origin->finding.capture = (*same)->finding.capture;
    list.erase(same);
  }
  list.insert(
      std::ranges::upper_bound(list, place_in_run(finding), {},
                               [](const auto& other) { return place_in_run(other->finding); }),
      origin);
  if (std::ssize(list) <= capacity) return !repeated;
  const bool kept = list.back() != origin;
  dropped += list.back()->finding.count;
  list.pop_back();
  return kept;
}

}  // namespace

Ledger::Ledger(const Options& options)
    : options_(options),
      include_("include", options.include),
      exclude_("exclude", options.exclude),
      allow_("allow", options.allow),
      ring_(options.max_ops, options.max_sites) {
  data.label = options.label;
  data.allow_unobserved = options.allow_unobserved;
}

bool Ledger::excludes(const Op& op, const NamePtr& scope) {
  if (!settled(scope) && (include_.uses_scopes() || exclude_.uses_scopes())) return false;
  const bool included = include_.empty() || include_.match(op.name, text_of(scope));
  return exclude_.match(op.name, text_of(scope)) || !included;
}

void Ledger::record(const Step& step) {
  if (filters()) return unfiltered_.push_back(record_of(step));
  ++data.counts.observed;
  fill(ring_.next(), step);
}

void Ledger::record(int64_t index, const Op& op, NamePtr scope, const at::Tensor& output,
                    const Stats& stats) {
  ++data.counts.observed;
  Record& record = ring_.next();
  record.index = index;
  record.op = &op;
  record.scope = std::move(scope);
  record.outputs.clear();
  record.outputs.emplace_back(stats, output.sizes(), output.scalar_type(), -1);
}

std::vector<Record> Ledger::recent() const { return ring_.last(kOpsBefore); }

void Ledger::convict(const std::shared_ptr<Origin>& origin) { waiting_.push_back({origin, true}); }

void Ledger::note(const std::shared_ptr<Origin>& origin) { waiting_.push_back({origin, false}); }

void Ledger::enter_settled() {
  for (; !unfiltered_.empty() && settled(unfiltered_.front().scope); unfiltered_.pop_front()) {
    Record& record = unfiltered_.front();
    const bool excluded = excludes(*record.op, record.scope);
    ++(excluded ? data.counts.excluded : data.counts.observed);
    if (!excluded) ring_.next() = std::move(record);
  }
  for (; !waiting_.empty() && settled(waiting_.front().origin->scope); waiting_.pop_front()) {
    enter(waiting_.front());
  }
}

void Ledger::enter(const Verdict& verdict) {
  Origin& origin = *verdict.origin;
  const std::string& op = origin.finding.op;
  if (!origin.excluded && !(filters() && excludes(Op{.name = op}, origin.scope))) {
    const bool allowed = allow_.match(op, text_of(origin.scope));
    if (allowed || !(verdict.guilty || options_.strict)) {
      origin.allowed = verdict.guilty;
      add(notes_, verdict.origin, options_.max_findings, data.counts.dropped_notes);
    } else if (add(findings_, verdict.origin, options_.max_findings,
                   data.counts.dropped_findings)) {
      announce(origin);
    }
  }
  origin.snapshot.reset();
}

void Ledger::announce(Origin& origin) {
  if (!options_.capture_dir.empty()) {
    ReportData so_far = data;
    so_far.findings = {finding_of(origin)};
    try {
      origin.finding.capture =
          save_capture(options_, seal(std::move(so_far)), origin.snapshot, *this);
    } catch (const std::exception& error) {
      warn(fmt::format("the finding was not captured: {}", error.what()));
    }
  }
  if (options_.callback || options_.on_finding == OnFinding::raise)
    news_.push_back(finding_of(origin));
}

const Origin* Ledger::first_finding() const {
  return findings_.empty() ? nullptr : findings_[0].get();
}

void Ledger::retract(const std::function<bool(const Origin&)>& which) {
  std::erase_if(findings_, [&](const auto& origin) { return which(*origin); });
}

void Ledger::unobserved(std::string_view op, std::string_view reason) {
  add_unobserved(data, {std::string(op), std::string(reason), 1});
}

void Ledger::warn(std::string warning) { add_warning(data, std::move(warning)); }

Finding Ledger::finding_of(const Origin& origin) const {
  Finding finding = origin.finding;
  finding.scope = text_of(origin.scope);
  if (origin.allowed) finding.consequence.insert(0, "allowed: ");
  finding.label = data.label;
  finding.rank = data.rank;
  for (const Record& record : origin.before) finding.before.push_back(expand(record));
  for (const Record& record : origin.trail) finding.trail.push_back(expand(record));
  return finding;
}

Report Ledger::close() {
  catch_up();
  for (const auto& origin : std::exchange(findings_, {}))
    data.findings.push_back(finding_of(*origin));
  for (const auto& origin : std::exchange(notes_, {})) data.notes.push_back(finding_of(*origin));
  // An allow rule that finds nothing to allow is no mistake, but these two then miss their aim.
  for (const std::string& rule : include_.unmatched())
    warn(fmt::format("include '{}' matched no op", rule));
  for (const std::string& rule : exclude_.unmatched())
    warn(fmt::format("exclude '{}' matched no op", rule));
  data.counts.dropped_ops = ring_.dropped();
  const auto ring = std::make_shared<const Ring>(std::move(ring_));
  data.ops = Lazy<std::vector<OpRecord>>([ring] { return ring->ops(); });
  if (ring->may_overflow_sites()) {
    set_sites(data, ring->sites());
  } else {
    data.sites = Lazy<std::vector<Site>>([ring] { return ring->sites().sorted(); });
  }
  return seal(std::move(data));
}

}  // namespace halfwatch::detail
