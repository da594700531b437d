#pragma once

#include <map>

#include <cofab/stats.hpp>

#include "link/transport.hpp"
#include "memory/exposure_cache.hpp"
#include "memory/revocation.hpp"
#include "protocol/handshake.hpp"
#include "protocol/records.hpp"
#include "session/session_context.hpp"
#include "session/session_directory.hpp"

namespace cofab::detail {

class acceptor;

/// Unread bytes that a session may hold on lane 0, and on each of the program's other lanes.
constexpr std::uint32_t main_window = std::uint32_t{512} << 10U;
constexpr std::uint32_t side_window = std::uint32_t{32} << 10U;
constexpr std::size_t all_windows = main_window + ((protocol::call_lane - 1) * side_window);

/// What the runtimes of a group have in common; a lone runtime is a group of one.
struct shared_resources {
  /// Opens the real fabric.
  shared_resources(const settings& chosen, std::size_t members);
  shared_resources(settings chosen, std::shared_ptr<network> nics);

  settings config;
  std::shared_ptr<network> fabric;
  std::shared_ptr<registry> memory;
  std::shared_ptr<session_directory> directory = std::make_shared<session_directory>();
  staging_pools staging{config.max_staging_bytes};
};

/// One runtime: its transport, limits and sessions.
class runtime_core final : public std::enable_shared_from_this<runtime_core>, closable, revocation_subscriber::member {
 public:
  /// A session's share of the limits.
  struct quota {
    budget::ticket session;
    budget::ticket windows;
  };

  runtime_core(std::shared_ptr<loop> on, shared_resources shared, std::size_t index);
  runtime_core(const runtime_core&) = delete;
  runtime_core& operator=(const runtime_core&) = delete;
  ~runtime_core();

  [[nodiscard]] loop& owner() const noexcept { return *loop_; }
  [[nodiscard]] const settings& config() const noexcept { return shared_.config; }
  [[nodiscard]] const std::shared_ptr<registry>& memory() const noexcept { return shared_.memory; }
  [[nodiscard]] const staging_pools& staging() const noexcept { return shared_.staging; }
  /// A launched mesh has a secret of its own, which stands in for the runtime's on its sessions.
  [[nodiscard]] std::optional<protocol::secret_key> key(std::string_view secret = {}) const {
    return secret.empty() ? key_ : protocol::derive_key(secret);
  }
  [[nodiscard]] const std::shared_ptr<session_directory>& directory() const noexcept { return shared_.directory; }
  list<reaching_session>& reaching() noexcept { return reaching_; }
  /// How many lanes of its sessions wait for their peers to read.
  std::size_t& stalled_lanes() noexcept { return stalled_lanes_; }
  exposure_cache& exposed() noexcept { return exposed_; }
  budget& received_bytes() noexcept { return received_; }
  /// What the sessions' windows leave of `max_received_bytes`.
  [[nodiscard]] std::size_t receive_room() const noexcept {
    return received_.limit() - std::min(received_.limit(), sessions_.used() * all_windows);
  }
  /// Throws errc::closed once the io_context is gone, or after `close_all`.
  transport& links();

  /// One with no listeners, which those who ask for the same address share. Throws cofab::error.
  std::shared_ptr<acceptor> acceptor_for_attachments(const socket_address& address,
                                                     const std::optional<protocol::secret_key>& with_key);

  /// Throws errc::limit_reached.
  quota take_quota();

  std::shared_ptr<region_state> register_region(std::span<std::byte> memory, access rights, bool writable,
                                                std::shared_ptr<void> owner, const placement& where = {});

  /// Listeners and connects in progress, which close before the sessions do.
  void add(closable& opener) noexcept { openers_.push_back(opener); }

  /// Closes listeners and sessions as their own `close` would, and opens no more. Calls `when_closed` once.
  void close_all(std::function<void()> when_closed);
  /// Gives up on that: aborts every session.
  void abort_all() noexcept;

  /// Counts and logs a client that was turned away.
  void note_refusal(const socket_address& client, std::string_view reason) noexcept;
  [[nodiscard]] const std::string& last_refusal() const noexcept { return last_refusal_; }
  void link_opened(session_core& session) noexcept;
  void session_established() noexcept { ++totals_.sessions_opened; }
  void link_closed(session_core& session, bool lost) noexcept;
  /// Keeps the counts of a session that is being destroyed.
  void retire(const session_stats& stats) noexcept;

  [[nodiscard]] event_loop_kind event_loop() const noexcept { return event_loop_; }
  /// All but `event_loop`.
  [[nodiscard]] runtime_stats stats();

 private:
  void each_open(auto visit);
  void each_reaching(auto visit);
  void shut_down() noexcept override;
  void wind_down() noexcept override;
  void settle(const std::shared_ptr<revocation>& pending) override;
  void expedite(const revocation& pending) override;
  void cut_off(std::uint64_t region, const seat_set& seats) noexcept override;

  std::shared_ptr<loop> loop_;
  event_loop_kind event_loop_ = loop_->runner()->kind();
  shared_resources shared_;
  std::optional<protocol::secret_key> key_;
  std::shared_ptr<revocation_subscriber> subscriber_;
  budget sessions_;
  budget received_;
  std::unique_ptr<transport> transport_;
  list<closable> openers_;
  list<session_core> open_;
  list<session_core> unvisited_;  // Open, and taken aside by `each_open`.
  list<session_core> ended_;      // Still held by a handle.
  list<reaching_session> reaching_;
  std::array<list<reaching_session>, protocol::claim_seats> by_seat_;
  std::string last_refusal_;
  std::size_t links_opened_ = 0;
  std::size_t stalled_lanes_ = 0;
  std::map<std::string, std::weak_ptr<acceptor>> for_attachments_;
  exposure_cache exposed_;
  runtime_stats totals_;
  time_point next_refusal_warning_;
  bool closing_ = false;
  std::function<void()> when_closed_;
};

}  // namespace cofab::detail
