#pragma once

#include "verdict/analyzer.h"
#include "watch/backlog.h"
#include "watch/packages.h"
#include "watch/report_builder.h"

namespace halfwatch::detail {

/// More work for a synchronous watch to do at each op. It is called under the watch's lock.
class Analysis {
 public:
  Analysis() = default;
  Analysis(const Analysis&) = delete;
  Analysis& operator=(const Analysis&) = delete;
  virtual ~Analysis() = default;

  virtual void before(Step& /*step*/) {}
  /// The outputs' statistics are there, and the step has not been analyzed. One that makes no
  /// floating-point values, such as a view, may have index 0.
  virtual void after(Step& step) = 0;
  /// For an op whose exception the watch itself cannot explain.
  virtual void thrown(Step& /*step*/, std::string_view /*message*/) {}
  virtual void result(const at::Tensor& /*tensor*/) {}
  /// After the watch's own verdicts.
  virtual void finish() {}
};

/// What the parts of one watch share, and the way of a step to its analyzer: in the order of the
/// ops, at once or as statistics arrive. Not thread-safe.
class Pipeline {
 public:
  /// `delay` is the Scanner's.
  Pipeline(Options chosen, bool shortcuts, int64_t dense_from, int delay);

  [[nodiscard]] Analyzer::Settings settings() const;

  void submit(StepPtr step);
  /// Analyzes what has arrived, and waits until there is room to hold that many bytes.
  void catch_up(int64_t room = 0);
  void analyze_all();
  void analyze_while(c10::function_ref<bool()> due);

  const Options options;
  const bool shortcuts;
  const int64_t dense_from;
  Scanner scanner;
  Namer namer;
  ReportBuilder builder;
  Analyzer analyzer;
  std::shared_ptr<Analysis> analysis;
  Storages storages;
  Backlog backlog;
  Packages packages;
  std::optional<c10::Device> gpu;  // the one used last
  bool scans_lost = false;
  int64_t serial = 0;
  int64_t training_step = 0;
  std::shared_ptr<const Optimizer> optimizer;

 private:
  void conclude(Step& step);
};

/// Nothing may be launched or waited for while a stream records a graph.
void throw_if_capturing(const at::Tensor& tensor, std::optional<void*> stream = {});

inline std::optional<void*> stream_of(const Step& step) {
  return step.compiled ? step.frame->compiled->stream : std::nullopt;
}

}  // namespace halfwatch::detail
