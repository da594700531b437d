#pragma once

#include <deque>
#include <optional>

#include <cofab/detail/session_operations.hpp>

#include "transfer/staging.hpp"

namespace cofab::detail {

/// The bytes of a message that is sent from GPU memory. They are loaded a portion at a time, a little ahead of their
/// use. Destroying this blocks until the loads that have begun are over.
class gpu_source : public list_node {
 public:
  static constexpr std::size_t portion_size = staging_pool::block_size;

  /// Throws cofab::error.
  gpu_source(staging& through, send_operation& of);

  /// Whether its streams have done what was queued before the send.
  [[nodiscard]] bool is_ready() noexcept { return !streams_.busy() && !streams_.failure() && !cancelling; }
  /// Loads what there is room for, and returns how many of the message's first bytes have been.
  std::size_t load();
  /// For a message that is one record: returns whether the send's `bytes` are now a copy in host memory.
  bool load_whole();
  /// The portion that holds this byte, which has been loaded and not released.
  [[nodiscard]] const staging_area::space& portion_at(std::size_t offset) const noexcept {
    return portions_[(offset / portion_size) - released_].place;
  }
  [[nodiscard]] bool is_loading() const noexcept { return !portions_.empty(); }
  /// Frees the portions that end by that offset.
  void release(std::size_t offset) noexcept;
  /// Goes back to the first byte. A message does that at most once.
  void rewind() noexcept;

  /// Withdraws the loads, and returns whether none is running.
  bool halt() noexcept;
  [[nodiscard]] std::error_code failure() const noexcept { return failure_ ? failure_ : streams_.failure(); }

  send_operation& op;
  std::optional<cancellation> cancelling;  // It waits for loads that had begun.

 private:
  struct loaded_portion {
    loaded_portion(staging& through, const staging_area::space& into) : place(into), copies(through) {}

    staging_area::space place;
    gpu_copies copies;
  };

  /// Withdraws their loads, and returns whether none is running.
  static bool halt(std::deque<loaded_portion>& all) noexcept;

  staging& staging_;
  gpu& on_;
  gpu_copies streams_;
  staging_area::turn turn_;
  std::deque<loaded_portion> portions_;
  std::deque<loaded_portion> rewound_;  // Until their loads are over.
  std::size_t released_ = 0;            // These two count portions.
  std::size_t loaded_ = 0;
  std::error_code failure_;
  std::vector<std::byte> whole_;
};

}  // namespace cofab::detail
