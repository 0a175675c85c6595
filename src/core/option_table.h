#pragma once

#include <halfwatch/options.h>

namespace halfwatch::detail {

/// Calls `fn(name, member, placeholder, help)` for each option that is plain data. The commands'
/// flags and Python's keywords come from here. A switch has no placeholder.
template <class Fn>
void for_each_option(const Fn& fn) {
  using O = Options;
  fn("include", &O::include, "OP@SCOPE", "Watch only what matches");
  fn("exclude", &O::exclude, "OP@SCOPE", "Leave out what matches");
  fn("allow", &O::allow, "OP@SCOPE", "Make matching findings notes");
  fn("strict", &O::strict, "", "Make every note a finding");
  fn("allow_unobserved", &O::allow_unobserved, "", "Be ok although some work could not be read");
  fn("nested", &O::nested, "", "Watch the ops inside custom ops too");
  fn("synchronous", &O::synchronous, "", "Wait for each GPU op's statistics");
  fn("poison_empty", &O::poison_empty, "", "Fill memory from empty() with NaN");
  fn("near_miss_bits", &O::near_miss_bits, "BITS", "Note ops with less headroom");
  fn("min_headroom_bits", &O::min_headroom_bits, "BITS", "Make less headroom a finding");
  fn("require_dtype", &O::require_dtype, "DTYPE", "Fail unless some op computes in it");
  fn("replay_bytes", &O::replay_bytes, "N", "Memory for replays");
  fn("max_ops", &O::max_ops, "N", "How many of the latest ops to keep");
  fn("max_findings", &O::max_findings, "N", "How many findings, and notes, to keep");
  fn("max_sites", &O::max_sites, "N", "How many sites to total");
  fn("capture_dir", &O::capture_dir, "DIR", "Save findings with their operands there");
  fn("capture_bytes", &O::capture_bytes, "N", "The most that folder may hold");
  fn("label", &O::label, "TEXT", "A name for this run");
  fn("rank", &O::rank, "N", "This process's rank");
}

}  // namespace halfwatch::detail
