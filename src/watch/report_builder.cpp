#include "watch/report_builder.h"

#include <fmt/format.h>

#include <algorithm>

#include "render/wording.h"
#include "scan/tensor.h"
#include "watch/capture.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kOpsBefore = 4;

std::optional<double> true_max_of(const Diagnosis& diagnosis) {
  const bool of_output = diagnosis.cause == Cause::overflow || diagnosis.cause == Cause::flush ||
                         diagnosis.cause == Cause::collapse;
  if (!of_output || !std::isfinite(diagnosis.value) || diagnosis.value <= 0) return std::nullopt;
  return diagnosis.value;
}

bool same_site(const Origin& a, const Origin& b) {
  if (is_of_optimizer(a.diagnosis) || is_of_optimizer(b.diagnosis))
    return is_of_optimizer(a.diagnosis) && is_of_optimizer(b.diagnosis);
  return a.kind() == b.kind() && a.record.op_name() == b.record.op_name() &&
         text_of(a.record.scope) == text_of(b.record.scope);
}

}  // namespace

ReportBuilder::ReportBuilder(const Options& options)
    : options_(options),
      include_("include", options.include),
      exclude_("exclude", options.exclude),
      allow_("allow", options.allow),
      ring_(options.max_ops, options.max_sites),
      announced_(std::max(options.max_sites, options.max_findings)) {
  data.label = options.label;
  data.allow_unobserved = options.allow_unobserved;
}

bool ReportBuilder::excludes(const Op& op, const NamePtr& scope) {
  if (!settled(scope) && (include_.uses_scopes() || exclude_.uses_scopes())) return false;
  const std::string& name = shown_op(op.name, scope);
  const bool included = include_.empty() || include_.match(name, text_of(scope));
  return exclude_.match(name, text_of(scope)) || !included;
}

void ReportBuilder::record(const Step& step) {
  if (filters()) return unfiltered_.push_back(record_of(step));
  ++data.counts.observed;
  Record& record = ring_.next();
  fill(record, step);
  if (options_.require_dtype) count_dtype(record);
}

[[gnu::flatten, gnu::noinline]] Record& ReportBuilder::record(int64_t index, const Op& op,
                                                              NamePtr scope, at::IntArrayRef shape,
                                                              at::ScalarType dtype,
                                                              const Stats& stats) {
  ++data.counts.observed;
  Record& record = ring_.next();
  record.index = index;
  record.op = &op;
  record.scope = std::move(scope);
  record.outputs.clear();
  record.outputs.emplace_back(stats, shape, dtype, /*mask=*/false);
  if (options_.require_dtype) count_dtype(record);
  return record;
}

[[gnu::noinline]] void ReportBuilder::count_dtype(const Record& record) {
  if (record.outputs.empty()) return;
  const at::ScalarType dtype = record.outputs[0].dtype;
  // Nothing computes in fp8: it is cast to, and read by a matmul.
  const bool copies = record.op->is(kCopies) && c10::elementSize(dtype) > 1;
  if (dtype == options_.require_dtype) {
    ++(copies ? in_required_dtype_.copied : in_required_dtype_.computed);
  } else if (!copies) {
    ++in_required_dtype_.other;
  }
}

/// A cast of the input or of the result does not make a run in that dtype.
void ReportBuilder::check_dtype() {
  const auto [computed, copied, other] = in_required_dtype_;
  const std::string dtype = dtype_name(options_.require_dtype.value());
  if (computed == 0 && (copied == 0 || other > 0)) {
    unobserved("require_dtype",
               fmt::format("no op computed in {}; convert the model and its inputs", dtype));
    data.allow_unobserved = false;
  }
}

std::shared_ptr<const Snapshot> ReportBuilder::snapshot(const Step& step) {
  return options_.capture_dir.empty() ? nullptr : take_snapshot(step, options_.capture_bytes);
}

void ReportBuilder::enter_settled() {
  for (; !unfiltered_.empty() && settled(unfiltered_.front().scope); unfiltered_.pop_front()) {
    Record& record = unfiltered_.front();
    const bool excluded = excludes(*record.op, record.scope);
    ++(excluded ? data.counts.excluded : data.counts.observed);
    if (excluded) continue;
    if (options_.require_dtype) count_dtype(record);
    ring_.next() = std::move(record);
  }
  for (; !waiting_.empty() && settled(waiting_.front()->record.scope); waiting_.pop_front()) {
    enter(waiting_.front());
  }
}

bool ReportBuilder::hides(const Origin& origin) {
  const Record& record = origin.record;
  return origin.excluded || (filters() && excludes(*record.op, record.scope)) ||
         allow_.match(record.op_name(), text_of(record.scope)) ||
         (is_of_optimizer(origin.diagnosis) &&
          allow_.match(step_of(*origin.diagnosis.optimizer), ""));
}

bool ReportBuilder::is_recomputed(const Origin& origin) const {
  return origin.diagnosis.backward && !origin.record.gradient &&
         std::ranges::any_of(findings_, [&](const Entry& one) {
           return !one.origin->diagnosis.backward && same_site(*one.origin, origin);
         });
}

void ReportBuilder::enter(const OriginPtr& origin) {
  using State = Origin::State;
  const Record& record = origin->record;
  const Diagnosis& diagnosis = origin->diagnosis;
  // One that went into another's fault needs no word of its own, unless the options hide that.
  const Origin* into = origin->state == State::merged || origin->state == State::postponed
                           ? origin->merged_into.get()
                           : nullptr;
  const bool lost = into != nullptr && into->state == State::reported &&
                    diagnosis.cause != Cause::mask_overflow && hides(*into);
  if ((origin->state == State::merged || origin->state == State::postponed) && !lost) return;
  if (!origin->excluded && !(filters() && excludes(*record.op, record.scope)) &&
      !is_recomputed(*origin)) {
    const bool allowed = hides(*origin);
    const bool gated =
        diagnosis.cause == Cause::near_limit &&
        std::log2(diagnosis.format->max / diagnosis.value) < options_.min_headroom_bits;
    const bool fault = gated || origin->state == State::reported;
    if (origin->state == State::unsettled || lost) {
      if (!allowed) {
        ++data.unsettled;
        unobserved(
            record.op_name(),
            why_unsettled(finding_of({origin}), lost ? Obstacle::hidden_by_fault : origin->obstacle,
                          (lost ? into->record.op : origin->obstructed_at)->name));
      }
    } else if (allowed || !(fault || options_.strict)) {
      insert(notes_, {.origin = origin, .allowed = fault, .gated = gated},
             data.counts.dropped_notes);
    } else {
      Entry entry{.origin = origin, .gated = gated};
      Entry* const kept = insert(findings_, entry, data.counts.dropped_findings);
      if (kept != nullptr) capture(*kept);
      if ((options_.callback || options_.on_finding == OnFinding::raise) &&
          (is_of_optimizer(diagnosis)
               ? announced_.add(Kind::underflow, step_of(*diagnosis.optimizer), "")
               : announced_.add(origin->kind(), record.op_name(), text_of(record.scope))))
        news_.push_back(finding_of(kept != nullptr ? *kept : entry));
    }
  }
  origin->snapshot.reset();
}

ReportBuilder::Entry* ReportBuilder::insert(Entries& list, Entry entry, int64_t& dropped) {
  const Origin& origin = *entry.origin;
  // Values come near the limit before they overflow, and are rounded among the subnormals before
  // they flush. Neither must hide what follows.
  const auto place = [](const Entry& one) {
    const Record& record = one.origin->record;
    const bool only_rounded = one.origin->diagnosis.subnormal && record.outputs[0].stats.zeros == 0;
    return std::pair(one.gated ? 2 : only_rounded ? 1 : 0, place_in_run(record.index));
  };
  const auto same =
      std::ranges::find_if(list, [&](const Entry& one) { return same_site(*one.origin, origin); });
  const bool repeated = same != list.end();
  if (repeated) {
    const auto turn = [](const Origin& one) {
      return std::tuple(one.record.training_step, one.diagnosis.before_optimizer, one.record.index);
    };
    if (turn(*same->origin) <= turn(origin)) return ++same->count, nullptr;
    entry.count += same->count;
    entry.capture = same->capture;
    list.erase(same);
  }
  entry.before = ring_.before(place(entry).second, kOpsBefore);
  const auto after = std::ranges::upper_bound(list, place(entry), {}, place);
  const auto at = static_cast<size_t>(after - list.begin());
  list.insert(after, std::move(entry));
  if (std::ssize(list) > options_.max_findings) {
    dropped += list.back().count;
    list.pop_back();
  }
  return repeated || at == list.size() ? nullptr : &list[at];
}

void ReportBuilder::capture(Entry& entry) {
  if (options_.capture_dir.empty()) return;
  ReportData so_far = data;
  so_far.findings = {finding_of(entry)};
  if (captured && !captured->add(so_far.findings[0])) return;
  try {
    entry.capture =
        save_capture(options_, seal(std::move(so_far)), entry.origin->snapshot.get(), *this);
  } catch (const std::exception& error) {
    warn(fmt::format("the finding was not captured: {}", error.what()));
  }
}

const Origin* ReportBuilder::first_finding() const {
  return findings_.empty() || findings_[0].gated ? nullptr : findings_[0].origin.get();
}

void ReportBuilder::retract(const std::function<bool(const Origin&)>& which) {
  std::erase_if(findings_, [&](const Entry& entry) { return which(*entry.origin); });
}

void ReportBuilder::unobserved(std::string_view op, std::string_view reason) {
  add_unobserved(data, {std::string(op), std::string(reason), 1});
}

void ReportBuilder::warn(std::string warning) { add_warning(data, std::move(warning)); }

Finding ReportBuilder::finding_of(const Entry& entry) const {
  const Origin& origin = *entry.origin;
  const Op& op = *origin.record.op;
  OpRecord record = expand(origin.record);
  Finding finding;
  finding.kind = origin.kind();
  finding.op = std::move(record.op);
  finding.scope = std::move(record.scope);
  finding.index = record.index;
  finding.step = origin.record.training_step;
  finding.outputs = std::move(record.outputs);
  const NamePtr& module = module_of(origin.record.scope);
  finding.module = settled(module) ? text_of(module) : parent_of(module->after->text);
  if (origin.stack) {
    // Masks overflow in healthy models, which must not wait for their debug information.
    const bool healthy = origin.diagnosis.cause == Cause::mask_overflow && !options_.strict &&
                         origin.state != Origin::State::reported;
    finding.callers = lines_of(*origin.stack, /*read_debug_info=*/!healthy);
  }
  if (!finding.callers.empty()) {
    finding.source = std::move(finding.callers.front());
    finding.callers.erase(finding.callers.begin());
  }
  finding.true_max = true_max_of(origin.diagnosis);
  const auto writer_of = [&](const OperandRecord& operand) -> std::string {
    if (operand.writer == nullptr) return "";
    const std::vector<Record> kept = ring_.before(operand.writer_index + 1, 1);
    const bool found = !kept.empty() && kept[0].index == operand.writer_index;
    return found ? shown_op(operand.writer->name, kept[0].scope) : operand.writer->name;
  };
  for (const OperandRecord& operand : origin.operands) {
    finding.operands.push_back(
        {dtype_name(operand.dtype),
         {operand.shape.begin(), operand.shape.end()},
         operand.stats,
         operand.position < op.parameters.size() ? op.parameters[operand.position].name : "",
         source_of_operand(writer_of(operand), operand.writer_index, operand.received,
                           operand.unwritten, operand.weight)});
  }
  finding.received = origin.diagnosis.cause == Cause::bad_operand &&
                     origin.operands.at(origin.diagnosis.operand).received;
  for (const Record& before : entry.before) finding.before.push_back(expand(before));
  for (const Record& hop : origin.trail) finding.trail.push_back(expand(hop));
  finding.count = entry.count;
  finding.rank = data.rank;
  finding.label = data.label;
  finding.capture = entry.capture;
  Diagnosis diagnosis = origin.diagnosis;
  diagnosis.cast |= op.is(kCasts);
  put_into_words(finding, diagnosis);
  if (entry.gated) finding.consequence = below_least_headroom(options_.min_headroom_bits);
  if (entry.allowed) finding.consequence.insert(0, "allowed: ");
  return finding;
}

Report ReportBuilder::close() {
  catch_up();
  // The fix for an optimizer's state is that for the gradients that were flushed before it, too.
  const auto of_optimizer = std::ranges::find_if(
      findings_, [](const Entry& one) { return is_of_optimizer(one.origin->diagnosis); });
  const auto flushed = std::find_if(findings_.begin(), of_optimizer, [](const Entry& one) {
    return one.origin->diagnosis.backward && one.origin->kind() == Kind::underflow;
  });
  if (of_optimizer != findings_.end()) std::rotate(flushed, of_optimizer, of_optimizer + 1);
  for (const Entry& entry : std::exchange(findings_, {}))
    data.findings.push_back(finding_of(entry));
  for (const Entry& entry : std::exchange(notes_, {})) data.notes.push_back(finding_of(entry));
  for (const Rules* rules : {&include_, &exclude_}) {
    for (const std::string& rule : rules->unmatched())
      data.idle_rules.push_back(rule + " matched no op");
  }
  for (const std::string& rule : allow_.unmatched())
    data.idle_rules.push_back(rule + " matched no finding");
  for (const std::string& warning : data.idle_rules) warn(warning);
  if (options_.require_dtype) check_dtype();
  data.counts.dropped_ops = ring_.dropped();
  const auto ring = std::make_shared<const Ring>(std::move(ring_));
  data.ops = Lazy<std::vector<OpRecord>>([ring] { return ring->ops(); });
  data.history = Lazy<HistoryData>([ring] { return ring->history(); });
  if (ring->may_overflow_sites()) {
    set_sites(data, ring->sites());
  } else {
    data.sites = Lazy<std::vector<Site>>([ring] { return ring->sites().sorted(); });
  }
  return seal(std::move(data));
}

}  // namespace halfwatch::detail
