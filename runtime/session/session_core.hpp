#pragma once

#include "link/ring/ring_upgrade.hpp"
#include "paths/failover.hpp"
#include "protocol/lifecycle.hpp"
#include "session/attach_point.hpp"
#include "session/runtime_core.hpp"
#include "session/stall_watch.hpp"
#include "transfer/access_server.hpp"
#include "transfer/portion_server.hpp"
#include "transfer/remote_access.hpp"

namespace cofab::detail {

/// Whoever is opening a session. It hears of exactly one outcome, unless it drops its handle first.
class session_opener {
 public:
  /// A dialled link is up, with this from the peer's connection manager. An error ends the session.
  virtual std::error_code vet(std::span<const std::byte> /*data*/) { return {}; }
  /// The key that the session was admitted by, which its later links prove too.
  [[nodiscard]] virtual std::optional<protocol::secret_key> key() const { return {}; }
  /// For a dialled session: the address that its rails are to dial too.
  [[nodiscard]] virtual socket_address dialled() const noexcept { return {}; }
  /// For an accepted session that takes rails. Returns what they come through, if anything.
  virtual const acceptor* enrol(attach_point& /*point*/) { return nullptr; }
  virtual void on_opened() = 0;
  /// `rejection` is what came with errc::connection_refused.
  virtual void on_not_opened(std::error_code code, std::span<const std::byte> rejection) = 0;

 protected:
  ~session_opener() = default;
};

/// Owns a link and the parts that run the protocol over it, and calls them; they never call it. It lives until it has
/// ended and its last handle is gone.
class session_core final : public counted, public list_node, public disposable, link_events, session_directory::target {
 public:
  struct message_lane {
    message_lane(session_context& context, transfers& rma, std::uint8_t index, std::size_t& stalled_lanes) noexcept;

    outbox out;
    inbox in;
    stall_watch stalls;
  };

  /// `connection_data` is for the connection manager. Throws cofab::error.
  static handle open(std::shared_ptr<runtime_core> runtime, runtime_core::quota share, link_ptr<frame_link> over,
                     protocol::role side, std::span<const std::byte> connection_data, session_opener& opener);
  ~session_core() override;

  /// Counts the operation, and calls `submit()`. The session holds it until it completes, and passes its cancellation
  /// to `Withdraw(session, op, type)`, which returns false if the fabric holds it. After a final cancellation, that
  /// ends the session.
  template <auto Withdraw, class Operation, class Submit>
  void start(Operation& op, Submit submit) noexcept;

  void abort() noexcept;
  void close() noexcept;
  void await_end(close_operation& op) noexcept;
  /// As the loop's: gives up all that is pending, and closes.
  void wind_down() noexcept;

  message_lane& lane(std::uint8_t index) { return lanes_[index] ? *lanes_[index] : make_lane(index); }
  [[nodiscard]] bool has_message(unsigned on_lane) const noexcept {
    return lanes_[on_lane] && lanes_[on_lane]->in.has_whole();
  }
  [[nodiscard]] bool has_unread(unsigned on_lane) const noexcept {
    return lanes_[on_lane] && !lanes_[on_lane]->in.empty();
  }
  [[nodiscard]] std::size_t next_message_size(unsigned on_lane) const noexcept {
    return lanes_[on_lane] ? lanes_[on_lane]->in.next_size() : 0;
  }
  /// The program would take RPC's messages if it received there.
  [[nodiscard]] bool is_read_by_rpc(unsigned on_lane) const noexcept { return rpc_router && on_lane % 2 == 0; }
  [[nodiscard]] const runtime_core& runtime() const noexcept { return *runtime_; }
  remote_access& access() noexcept { return access_; }
  rail_set& rails() noexcept { return transfers_.rails; }
  session_context& context() noexcept { return context_; }
  [[nodiscard]] const protocol::lifecycle& life() const noexcept { return life_; }
  /// Whether it ended with nothing for an application to see.
  [[nodiscard]] bool failed_silently() const noexcept;
  [[nodiscard]] const std::string& close_reason() const noexcept { return reason_; }
  [[nodiscard]] const socket_address& peer_address() const noexcept { return peer_address_; }
  [[nodiscard]] session_stats snapshot() const noexcept;

  /// The peer is to claim our regions in this seat, and the session joins those that share it.
  void take_seat(std::uint8_t seat, list<reaching_session>& sharers) noexcept {
    transfers_.seat = seat;
    sharers.push_back(seated_);
  }
  /// These two return whether later revocations may concern the session.
  bool settle(const std::shared_ptr<revocation>& pending) noexcept;
  bool expedite(const revocation& pending) noexcept;

  /// As in rpc_support.hpp.
  bool recall(std::uint64_t loan) noexcept;
  void forget(std::uint64_t loan) noexcept;

  /// Closes the links, and only then completes everything that is pending.
  void end(std::error_code code, std::string_view reason) noexcept;
  /// Calls `step`, and ends the session if that throws.
  template <class Step>
  [[gnu::always_inline]] void guarded(Step step) noexcept {
    if (owner().inherited()) [[unlikely]]
      return;
    try {
      step();
    } catch (...) {
      end_by_exception();
    }
  }

  counted* rpc_router = nullptr;
  [[nodiscard]] std::uint64_t unconfirmed_messages(bool with_calls) const noexcept;

 private:
  using state = protocol::lifecycle::state;
  struct opening;
  class grace_timer;

  session_core(std::shared_ptr<runtime_core> runtime, runtime_core::quota share, link_ptr<frame_link> over,
               protocol::role side, session_opener& opener);
  void on_last_handle() noexcept override;
  [[gnu::cold]] void end_by_exception() noexcept;
  void set_reason(std::string_view reason) noexcept;
  void on_held(operation& op, session_part& part, cancellation type);

  // In session_opening.cpp.
  void on_connected(std::span<const std::byte> data) override;
  void on_rejected(std::span<const std::byte> data) override;
  void on_hello(const protocol::hello& record);
  void on_move(const protocol::move& record);
  void greet();
  void offer_rails();
  void answer_hello(const protocol::hello_tail& theirs);
  void number_frames();
  [[nodiscard]] bool awaits_move() const noexcept;
  void move_without_word(std::error_code code, std::string_view reason);
  void attach(std::unique_ptr<connection_request> request) noexcept override;
  void leave_directory() noexcept;
  [[nodiscard]] bool awaits_rail() noexcept;
  void use(link_ptr<frame_link> over);
  void enter_open();
  void finish_opening();

  // In session_records.cpp.
  void on_frame(std::span<const std::byte> records) override;
  template <class Record>
  void on_record(const Record& record, std::uint8_t on_lane);
  void on_closing(const protocol::closing& record);
  void check_backlog(std::size_t before_frame);
  void on_stalled(std::uint8_t on_lane);

  void on_broken(std::error_code code, std::string_view reason) override;
  void on_writable() override { context_.wake(); }
  [[gnu::cold]] message_lane& make_lane(std::uint8_t index);
  template <class Visit>
  void each_lane(Visit visit) const {
    for (const auto& next : lanes_) {
      if (next) visit(*next);
    }
  }
  void pump();
  void pump_parts();
  /// Returns whether there may be more to do.
  bool pump_with_gpus();
  portion_server& portions();
  void release_quota_if_read() noexcept;
  void on_tick();
  void schedule_tick();
  void on_goodbye_overdue();

  std::shared_ptr<runtime_core> runtime_;
  runtime_core::quota quota_;
  protocol::lifecycle life_;
  member_work<session_core, &session_core::pump> pump_;
  member_timer<session_core, &session_core::on_tick> tick_;
  member_timer<session_core, &session_core::on_goodbye_overdue> goodbye_{owner(), *this};
  session_context context_;

  reaching_session seated_;

  transfers transfers_;
  access_client access_client_;
  access_server access_server_;
  std::unique_ptr<portion_server> portion_server_;  // Made on first use.
  remote_access access_;
  std::array<std::unique_ptr<message_lane>, protocol::lane_count> lanes_;
  unsigned lanes_with_arrivals_ = 0;  // A bit for each, in the frame being parsed.
  unsigned first_to_pump_ = 0;
  bool unattended_ = false;  // Nobody is left to be told how it ends.
  bool peer_cut_short_ = false;
  std::size_t owed_in_backlog_ = 0;
  list<close_operation> awaiting_end_;

  socket_address peer_address_;
  std::string reason_;
  protocol::watchdog silence_;
  std::unique_ptr<attach_point> attach_point_;
  std::unique_ptr<failover> failover_;
  std::unique_ptr<opening> opening_;  // Until the opener has heard.
  link_ptr<frame_link> link_;         // After all that holds memory for it, so that it would be closed first.
};

/// What only the handshake needs.
struct session_core::opening final : disposable, link_events {
  opening(session_core& session, protocol::role which, session_opener& told) noexcept
      : side(which),
        opener(&told),
        upgrade(session.owner(), session.context_.config, *session.context_.memory, session.peer_address_, ours) {}

  // The link that is not in use has nothing to say.
  void on_connected(std::span<const std::byte> /*data*/) override {}
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code /*code*/, std::string_view /*reason*/) override {}

  protocol::role side;
  session_opener* opener;  // Null once it has dropped its handle.
  protocol::hello_tail ours;
  ring_upgrade upgrade;
  link_ptr<frame_link> other;  // While moving: the acceptor's ring, or the dialler's first link.
  std::uint64_t acceptor_moves = protocol::destination::stay;  // Once the frame in hand has been parsed.
  std::span<const std::byte> rejection;
};

template <auto Withdraw, class Operation, class Submit>
[[gnu::always_inline]] inline void session_core::start(Operation& op, Submit submit) noexcept {
  ++context_.stats.operations_in_flight;
  op.cancel = [](operation& base, cancellation type) {
    auto& self = static_cast<Operation&>(base);
    auto& session = self.session.template as<session_core>();
    session.guarded([&] {
      // Another branch of an `||` has taken its result, which could be dropped while a grace ran. So there is none.
      const bool hurries =
          !std::same_as<Operation, close_operation> && type == cancellation::terminal && session.owner().after_claim();
      if (hurries) type = cancellation::overdue;
      if (!Withdraw(session, self, type)) session.on_held(self, self, type);
    });
  };
  try {
    submit();
  } catch (...) {
    end_by_exception();
    if (op.cancel) context_.complete(op, life_.refusal());  // No part had taken it yet.
  }
}

}  // namespace cofab::detail
