#pragma once

#include <deque>

#include <cofab/stats.hpp>

#include "link/transport.hpp"
#include "memory/frame_pool.hpp"
#include "memory/revocation.hpp"
#include "protocol/handshake.hpp"
#include "protocol/records.hpp"

namespace cofab::detail {

class session_core;

/// Unread bytes that a session may hold on lane 0, and on each other lane.
constexpr std::uint32_t main_window = std::uint32_t{512} << 10U;
constexpr std::uint32_t side_window = std::uint32_t{32} << 10U;
constexpr std::size_t all_windows = main_window + ((protocol::lane_count - 1) * side_window);

/// What the runtimes of a group have in common; a lone runtime is a group of one.
struct shared_resources {
  /// Opens the real fabric.
  shared_resources(const settings& chosen, std::size_t members);
  shared_resources(settings chosen, std::shared_ptr<network> nics);

  settings config;
  std::shared_ptr<network> fabric;
  std::shared_ptr<registry> books;
};

/// One runtime: its transport, frames, limits and sessions.
class runtime_core final : public std::enable_shared_from_this<runtime_core>, resident, revocation_party::member {
 public:
  /// A session's share of the limits.
  struct seat {
    budget::ticket session;
    budget::ticket windows;
  };

  runtime_core(std::shared_ptr<loop> on, shared_resources shared, std::size_t index);
  runtime_core(const runtime_core&) = delete;
  runtime_core& operator=(const runtime_core&) = delete;
  ~runtime_core();

  [[nodiscard]] loop& owner() const noexcept { return *loop_; }
  [[nodiscard]] const settings& config() const noexcept { return shared_.config; }
  [[nodiscard]] registry& books() const noexcept { return *shared_.books; }
  [[nodiscard]] const std::optional<protocol::secret_key>& key() const noexcept { return key_; }
  frame_pools& frames(std::uint32_t nic) noexcept { return pools_[nic]; }
  budget& received_bytes() noexcept { return received_; }
  /// Throws errc::closed once the io_context is gone, or after `close_all`.
  transport& links();

  /// Throws errc::limit_reached.
  seat take_seat();

  std::shared_ptr<region_state> register_region(std::span<std::byte> memory, access rights,
                                                std::shared_ptr<void> owner);

  /// Carries out a peer's atomic on one of our regions.
  protocol::atomic_result apply(const protocol::atomic_request& request);

  /// Listeners and connects in progress, which close before the sessions do.
  void add(resident& opener) noexcept { openers_.push_back(opener); }

  /// Closes listeners and sessions as their own `close` would, and opens no more. Calls `when_closed` once.
  void close_all(std::function<void()> when_closed);

  void link_opened(session_core& session) noexcept;
  void session_established() noexcept { ++totals_.sessions_opened; }
  void link_closed(session_core& session, bool lost) noexcept;
  /// Keeps the counts of a session that is being destroyed.
  void retire(const session_stats& stats) noexcept;

  /// All but `event_loop`.
  [[nodiscard]] runtime_stats stats();

 private:
  void shut_down() noexcept override;
  void settle(const std::shared_ptr<revocation>& pending) override;
  void hurry(const revocation& pending) override;

  std::shared_ptr<loop> loop_;
  shared_resources shared_;
  std::optional<protocol::secret_key> key_;
  std::shared_ptr<revocation_party> party_;
  budget sessions_;
  budget received_;
  std::deque<frame_pools> pools_;
  std::unique_ptr<transport> transport_;
  list<resident> openers_;
  list<session_core> open_;
  list<session_core> ended_;  // Still held by a handle.
  // Spares atomics the registry's lock. A revocation reaches it before the memory can go.
  std::unordered_map<std::uint64_t, std::span<std::byte>> atomic_targets_;
  runtime_stats totals_;
  bool closing_ = false;
  std::function<void()> when_closed_;
};

}  // namespace cofab::detail
