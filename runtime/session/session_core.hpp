#pragma once

#include "loop/backstop.hpp"
#include "protocol/farewell.hpp"
#include "protocol/liveness.hpp"
#include "protocol/packing.hpp"
#include "session/frame_channel.hpp"
#include "session/inbox.hpp"
#include "session/outbox.hpp"
#include "session/remote_access.hpp"
#include "session/runtime_core.hpp"
#include "session/settlements.hpp"

namespace cofab::detail {

/// Whoever is opening a session. It hears of exactly one outcome, unless it drops its handle first.
class session_opener {
 public:
  /// The link is up, with this from the peer's connection manager. An error ends the session.
  virtual std::error_code vet(std::span<const std::byte> /*data*/) { return {}; }
  virtual void on_opened() = 0;
  /// `rejection` is what came with errc::connection_refused.
  virtual void on_not_opened(std::error_code code, std::span<const std::byte> rejection) = 0;

 protected:
  ~session_opener() = default;
};

/// Runs the protocol over one link. It lives until it has ended and its last handle is gone.
///
/// Its parts never end it from inside themselves: they throw a violation, or call `end_soon`.
class session_core final : public counted, public list_node, link_events {
 public:
  enum class role : std::uint8_t { dialler, acceptor };

  struct message_lane {
    message_lane(session_core& session, std::uint8_t index) noexcept;

    outbox out;
    inbox in;
  };

  /// `connection_data` is for the connection manager. Throws cofab::error.
  static handle open(std::shared_ptr<runtime_core> runtime, runtime_core::seat place, std::unique_ptr<link> over,
                     role side, std::span<const std::byte> connection_data, session_opener& opener);

  // For the handles.

  /// Counts the operation. If the session takes no new work, completes it and returns false.
  bool admit(operation& op, session_part& part) noexcept {
    ++stats_.operations_in_flight;
    if (refusal_) complete(op, part, refusal_);
    return !refusal_;
  }
  void submit(close_operation& op);
  void abort() noexcept;
  [[nodiscard]] bool is_open() const noexcept { return !refusal_; }
  [[nodiscard]] bool ended() const noexcept { return link_ == nullptr; }
  /// Whether it ended with nothing for an application to see.
  [[nodiscard]] bool failed_silently() const noexcept;
  [[nodiscard]] const std::string& close_reason() const noexcept { return reason_; }
  [[nodiscard]] const socket_address& peer_address() const noexcept { return peer_address_; }
  [[nodiscard]] session_stats snapshot() const noexcept;

  message_lane& lane(std::uint8_t index) { return lanes_[index] ? *lanes_[index] : make_lane(index); }

  // For the runtime.

  void begin_closing();
  void settle(const std::shared_ptr<revocation>& pending);
  void hurry(const revocation& pending) { settlements_.hurry(pending); }

  // For its parts.

  [[nodiscard]] runtime_core& runtime() const noexcept { return *runtime_; }
  [[nodiscard]] const settings& config() const noexcept { return runtime_->config(); }
  [[nodiscard]] registry& books() const noexcept { return runtime_->books(); }
  [[nodiscard]] frame_pools& frames() const noexcept { return runtime_->frames(nic_); }
  [[nodiscard]] std::uint32_t nic() const noexcept { return nic_; }
  [[nodiscard]] const domain_traits& traits() const noexcept { return traits_; }
  [[nodiscard]] const protocol::hello& peer() const noexcept { return peer_; }
  [[nodiscard]] bool peer_finished() const noexcept { return farewell_.peer_finished(); }
  [[nodiscard]] std::size_t max_message_size() const noexcept { return max_message_size_; }
  [[nodiscard]] duration heartbeat() const noexcept { return heartbeat_; }
  [[nodiscard]] std::uint64_t fenced() const noexcept { return fences_answered_; }
  link& wire() noexcept { return *link_; }
  frame_channel& channel() noexcept { return *channel_; }  // NOLINT(bugprone-unchecked-optional-access)
  transfers& rma() noexcept { return transfers_; }
  detail::atomics& atomic_requests() noexcept { return atomics_; }
  large_buffers& buffers();
  session_stats& stats() noexcept { return stats_; }

  void complete(operation& op, session_part& part, std::error_code result) noexcept {
    if (result || part.grace) result = conclude(part, result);
    --stats_.operations_in_flight;
    owner().complete(op, result);
  }
  /// Starts the countdown to closing the session, if the cancellation is terminal.
  void begin_grace(session_part& part, cancellation type);

  template <class Record>
  void send_control(const Record& record, std::uint8_t on_lane = 0) {
    if (!channel_) return;
    channel_->write(record, on_lane);
    pump_later();
  }

  void message_written() {
    pump_later();
    if (packing_.message_written()) channel().flush();
  }

  void count_sent(std::size_t bytes) noexcept {
    ++stats_.messages_sent;
    stats_.bytes_sent += bytes;
  }
  void count_received(std::size_t bytes) noexcept {
    ++stats_.messages_received;
    stats_.bytes_received += bytes;
  }

  /// The number that `fenced` reaches once the peer has handled everything posted so far.
  std::uint64_t request_fence() noexcept;
  void note_progress() noexcept { closing_stall_.feed(); }
  void pump_later() noexcept { owner().defer(pump_); }
  void inbox_emptied() noexcept;

  /// Closes the link, and only then completes everything that is pending.
  void end(std::error_code code, std::string reason) noexcept;
  void end_soon(std::error_code code, std::string reason);

 private:
  session_core(std::shared_ptr<runtime_core> runtime, runtime_core::seat place, std::unique_ptr<link> over, role side,
               std::span<const std::byte> connection_data, session_opener& opener);
  ~session_core() override;
  void on_last_handle() noexcept override;

  void on_connected(std::span<const std::byte> data) override;
  void on_rejected(std::span<const std::byte> data) override;
  void on_broken(std::error_code code, std::string reason) override;
  void on_received(unsigned slot, std::size_t size) override;
  void on_sent(unsigned slot) override;
  void on_transferred(unsigned slot) override;

  // In session_records.cpp.
  void handle_frame(unsigned slot, std::size_t size);
  template <class Record>
  void on_record(const Record& record, std::uint8_t on_lane);
  void on_hello(const protocol::hello& record);
  void on_closing(const protocol::closing& record);

  void advance_handshake();
  message_lane& make_lane(std::uint8_t index);
  template <class Visit>
  void each_lane(Visit visit) const {
    for (const auto& next : lanes_) {
      if (next) visit(*next);
    }
  }
  void pump();
  void exchange_fences();

  void advance_close();
  void on_tick();
  void schedule_tick();
  std::error_code conclude(session_part& part, std::error_code result) noexcept;

  std::shared_ptr<runtime_core> runtime_;
  runtime_core::seat seat_;
  std::uint32_t nic_;
  const domain_traits& traits_;
  socket_address peer_address_;
  session_stats stats_;

  // The link is declared after all that holds memory for it, so that it would be closed first.
  std::optional<frame_channel> channel_;
  std::array<std::unique_ptr<message_lane>, protocol::lane_count> lanes_;
  transfers transfers_;
  detail::atomics atomics_;
  settlements settlements_;
  std::shared_ptr<large_buffers> buffers_;
  std::unique_ptr<link> link_;

  role role_;
  session_opener* opener_;
  std::vector<std::byte> connection_data_;  // Until the link is started; then a rejection's.
  bool started_ = false;
  bool connected_ = false;
  bool greeted_ = false;
  bool heard_hello_ = false;
  bool established_ = false;
  protocol::hello peer_{};
  std::size_t max_message_size_;

  protocol::packing packing_;
  bool fence_wanted_ = false;
  std::uint64_t fences_sent_ = 0;
  std::uint64_t fences_answered_ = 0;
  std::uint64_t fence_to_answer_ = 0;

  bool closing_ = false;
  protocol::farewell farewell_;
  list<close_operation> closers_;
  std::error_code refusal_;  // What new operations end with.
  std::error_code close_result_;
  std::error_code doom_;  // Set by `end_soon`.
  std::string reason_;

  duration heartbeat_{};

  protocol::watchdog silence_;
  protocol::watchdog closing_stall_;
  member_task<session_core, &session_core::pump> pump_;
  member_task<session_core, &session_core::pump> retry_;
  backstop<session_core, &session_core::pump_later> backstop_;
  member_timer<session_core, &session_core::on_tick> tick_;
};

}  // namespace cofab::detail
