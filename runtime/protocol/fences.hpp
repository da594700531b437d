#pragma once

#include <optional>
#include <utility>

#include "protocol/records.hpp"

namespace cofab::detail::protocol {

/// A fence's answer proves that the peer has handled everything posted before it. Only the latest question and the
/// latest answer matter, so neither ever queues up.
class fences {
 public:
  /// The number that `answered` reaches once the peer has handled everything posted so far.
  std::uint64_t request() noexcept {
    wanted_ = true;
    return sent_ + 1;
  }
  [[nodiscard]] std::uint64_t answered() const noexcept { return answered_; }

  void heard(const fence& record) noexcept { to_answer_ = record.number; }
  void heard(const fenced& record) {
    if (record.number > sent_ || record.number <= answered_) throw violation("it answered a fence out of turn");
    answered_ = record.number;
  }

  /// Offers `send` what is due. It returns whether it took the record.
  void send_due(auto send) {
    if (to_answer_ != 0 && send(fenced{to_answer_})) to_answer_ = 0;
    if (wanted_ && send(fence{sent_ + 1})) {
      ++sent_;
      wanted_ = false;
    }
  }

 private:
  bool wanted_ = false;
  std::uint64_t sent_ = 0;
  std::uint64_t answered_ = 0;
  std::uint64_t to_answer_ = 0;
};

}  // namespace cofab::detail::protocol
