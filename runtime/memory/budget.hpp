#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace cofab::detail {

/// A limit that any thread may draw on. It must outlive its tickets.
class budget {
 public:
  class ticket {
   public:
    ticket() = default;
    ticket(ticket&& other) noexcept : source_(std::exchange(other.source_, nullptr)), amount_(other.amount_) {}
    ticket& operator=(ticket other) noexcept {
      std::swap(source_, other.source_);
      std::swap(amount_, other.amount_);
      return *this;
    }
    ~ticket() {
      if (source_) source_->used_.fetch_sub(amount_, std::memory_order_relaxed);
    }

    explicit operator bool() const noexcept { return source_ != nullptr; }
    [[nodiscard]] std::size_t amount() const noexcept { return source_ ? amount_ : 0; }

   private:
    friend class budget;
    ticket(budget& source, std::size_t amount) noexcept : source_(&source), amount_(amount) {}

    budget* source_ = nullptr;
    std::size_t amount_ = 0;
  };

  constexpr explicit budget(std::size_t limit) noexcept : limit_(limit) {}

  /// An empty ticket if that much is not left.
  [[nodiscard]] ticket take(std::size_t amount) noexcept {
    std::size_t before = used();
    while (amount <= limit_ - before) {
      if (used_.compare_exchange_weak(before, before + amount, std::memory_order_relaxed)) return {*this, amount};
    }
    return {};
  }

  [[nodiscard]] std::size_t used() const noexcept { return used_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::size_t limit() const noexcept { return limit_; }

 private:
  std::size_t limit_;
  std::atomic<std::size_t> used_ = 0;
};

}  // namespace cofab::detail
