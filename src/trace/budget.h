#pragma once

#include <cstdint>
#include <utility>

namespace halfwatch::detail {

/// A number of bytes that several holders share. It must outlive its charges.
class Budget {
 public:
  /// Counts against the budget for as long as it lives.
  class Charge {
   public:
    Charge() = default;
    explicit Charge(Budget& budget) : budget_(&budget) {}
    Charge(Charge&& other) noexcept
        : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
    Charge& operator=(Charge&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Charge() { set(0); }

    void set(int64_t bytes) {
      if (budget_ != nullptr) budget_->used_ += bytes - bytes_;
      bytes_ = bytes;
    }
    [[nodiscard]] int64_t bytes() const { return bytes_; }

   private:
    Budget* budget_ = nullptr;
    int64_t bytes_ = 0;
  };

  explicit Budget(int64_t limit) : limit_(limit) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  [[nodiscard]] int64_t room() const { return limit_ - used_; }

 private:
  int64_t limit_;
  int64_t used_ = 0;
};

}  // namespace halfwatch::detail
