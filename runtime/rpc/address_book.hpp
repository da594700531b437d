#pragma once

#include <list>

#include <cofab/rpc/codec.hpp>

#include "link/address.hpp"
#include "loop/background_step.hpp"
#include "support/back_off.hpp"

namespace cofab::rpc::detail {

/// The addresses that a channel was given, and the servers that they stand for now. It has no timer, so it looks names
/// up only while its channel is in use.
class address_book {
 public:
  struct entry {
    std::string given;
    host_and_port parts;
    std::vector<std::string> servers;  // In numbers. A lookup that fails leaves them as they were.
    std::error_code trouble;           // Of the last lookup.
    time_point due = time_point::min();
    time_point asked = time_point::min();
    bool is_name = true;
    bool looking = false;
    back_off pauses;
    background_step lookup;
  };

  /// `on_lookup` is called after each.
  address_book(loop& owner, duration interval, std::function<void()> on_lookup)
      : owner_(owner), interval_(interval), on_lookup_(std::move(on_lookup)) {}

  /// Throws errc::invalid_address, and then changes nothing.
  void set(const std::vector<std::string>& addresses);
  [[nodiscard]] const std::list<entry>& entries() const noexcept { return entries_; }

  [[nodiscard]] time_point next_lookup() const noexcept { return next_lookup_; }
  void look_up_if_due(time_point now) {
    if (now >= next_lookup_) look_up_due(now);
  }
  /// One of that address's servers has failed, so it may have moved.
  void doubt(const std::string& given);
  /// When the latest lookup began of those whose names have had no answer yet.
  [[nodiscard]] time_point unanswered_since() const noexcept;

 private:
  void look_up_due(time_point now);
  void on_answer(entry& name, const std::exception_ptr& failure, const std::any& result);
  void plan() noexcept;

  loop& owner_;
  duration interval_;
  std::function<void()> on_lookup_;
  std::list<entry> entries_;
  time_point next_lookup_ = time_point::max();
};

}  // namespace cofab::rpc::detail
