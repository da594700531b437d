#pragma once

#include <algorithm>
#include <array>

namespace efa_stand_in {

/// Holds what a work request can, and remembers if it was given more.
template <class T, std::size_t Most>
class short_list {
 public:
  void append(const T* first, std::size_t count) noexcept {
    overflowed_ = overflowed_ || count > Most - size_;
    if (overflowed_) return;
    std::copy_n(first, count, items_.data() + size_);
    size_ += count;
  }

  [[nodiscard]] bool overflowed() const noexcept { return overflowed_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] const T* begin() const noexcept { return items_.data(); }
  [[nodiscard]] const T* end() const noexcept { return items_.data() + size_; }

 private:
  std::array<T, Most> items_{};
  std::size_t size_ = 0;
  bool overflowed_ = false;
};

}  // namespace efa_stand_in
