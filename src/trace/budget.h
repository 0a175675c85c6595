#pragma once

#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <utility>

namespace halfwatch::detail {

/// A number of bytes that several holders share. It must outlive its charges.
class Budget {
 public:
  /// Counts against the budget for as long as it lives.
  class Charge {
   public:
    /// Charges for the same `memory` count once.
    Charge(Budget& budget, const void* memory, int64_t bytes) : budget_(&budget), memory_(memory) {
      Held& held = budget.held_[memory];
      ++held.charges;
      budget.used_ += bytes - std::exchange(held.bytes, bytes);
    }
    Charge(Charge&& other) noexcept
        : budget_(std::exchange(other.budget_, nullptr)), memory_(other.memory_) {}
    Charge& operator=(Charge&& other) = delete;
    ~Charge() {
      if (budget_ == nullptr) return;
      const auto held = budget_->held_.find(memory_);
      if (--held->second.charges > 0) return;
      budget_->used_ -= held->second.bytes;
      budget_->held_.erase(held);
    }

    void set(int64_t bytes) {
      budget_->used_ += bytes - std::exchange(budget_->held_[memory_].bytes, bytes);
    }

   private:
    Budget* budget_;
    const void* memory_;
  };

  explicit Budget(int64_t limit) : limit_(limit) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  [[nodiscard]] int64_t limit() const { return limit_; }
  [[nodiscard]] int64_t used() const { return used_; }
  [[nodiscard]] int64_t room() const { return limit_ - used_; }

 private:
  struct Held {
    int64_t bytes = 0;
    int64_t charges = 0;
  };

  int64_t limit_;
  int64_t used_ = 0;
  ska::flat_hash_map<const void*, Held> held_;
};

}  // namespace halfwatch::detail
