// Marks on rare branches. The simulation reports any that its seeds never reach, and a test can check that it got
// there.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

namespace cofab::detail {

/// Every mark in the program is in one list from the start, whether it is ever reached or not.
struct mark_count {
  explicit mark_count(const char* text) noexcept : name(text), next(std::exchange(first, this)) {}

  static inline constinit const mark_count* first = nullptr;
  const char* name;
  const mark_count* next;
  std::atomic<std::uint64_t> times = 0;
};

template <std::size_t Size>
struct mark_name {
  consteval mark_name(const char (&literal)[Size]) { std::copy_n(literal, Size, text.begin()); }
  std::array<char, Size> text{};
};

template <mark_name Name>
inline mark_count count_of_mark{Name.text.data()};

template <mark_name Name>
void mark() noexcept {
  count_of_mark<Name>.times.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace cofab::detail
