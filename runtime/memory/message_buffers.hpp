#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <cofab/detail/timer.hpp>

#include "memory/mapping.hpp"
#include "memory/registry.hpp"

namespace cofab::detail {

/// The buffers of one session's large messages. They keep their pages and their registration for its next ones, until
/// they have been unused for a second or two. A sender could claim to have written what it did not, so buffers never
/// pass from one session to another.
class message_buffers final : public std::enable_shared_from_this<message_buffers>, pin_cache, timer {
 public:
  enum class purpose : std::uint8_t {
    plain,    ///< Only the loop touches it.
    source,   ///< Our writes leave from it.
    exposed,  ///< The peer writes into it.
  };

  /// Memory that goes back when this is destroyed, on any thread. It may outlive the session.
  class buffer {
   public:
    buffer() = default;
    buffer(buffer&&) noexcept = default;
    buffer& operator=(buffer other) noexcept {
      std::swap(memory_, other.memory_);
      std::swap(home_, other.home_);
      std::swap(registered_, other.registered_);
      return *this;
    }
    ~buffer() {
      if (const auto home = home_.lock()) home->give_back(std::move(memory_));
    }

    [[nodiscard]] std::byte* data() const noexcept { return memory_.bytes().data(); }
    /// Null if it could not be registered, and after `finish`.
    [[nodiscard]] pinned* registered() const noexcept { return registered_; }
    /// The fabric has done with it, so its registration may be closed to make room.
    void finish() noexcept;

   private:
    friend class message_buffers;

    mapping memory_;
    std::weak_ptr<message_buffers> home_;
    pinned* registered_ = nullptr;
  };

  message_buffers(loop& on, std::shared_ptr<registry> memory, std::uint32_t nic);
  message_buffers(const message_buffers&) = delete;
  message_buffers& operator=(const message_buffers&) = delete;
  ~message_buffers() override;

  /// Throws errc::out_of_resources.
  buffer take(std::size_t size, purpose use);
  /// Closes every registration, and keeps nothing more. Only once the link is closed.
  void close() noexcept;
  [[nodiscard]] std::size_t pinned_bytes() const noexcept;

 private:
  struct entry {
    std::span<std::byte> bytes;
    purpose use;
    bool in_use = true;      // By the fabric.
    bool is_recent = false;  // Given back since the last sweep.
    mapping spare{};         // Empty while the buffer is out. Declared before `pin`, so that it is unmapped after.
    budget::ticket spare_share{};
    pinned pin{};
  };
  using entry_list = std::vector<std::unique_ptr<entry>>;

  /// The sweep, which frees what has not been used since the last one.
  void on_expiry() override;
  void release_idle() noexcept override;
  void give_back(mapping memory) noexcept;
  bool reuse(buffer& into, std::size_t size, purpose use);
  void enrol(buffer& fresh, purpose use);
  entry_list::iterator find(const std::byte* data) noexcept;

  std::shared_ptr<registry> registry_;
  std::uint32_t nic_;
  mutable std::mutex mutex_;
  entry_list entries_;  // Oldest first.
  bool taken_ = false;  // Since the last sweep.
};

}  // namespace cofab::detail
