#pragma once

#include <cofab/runtime.hpp>

#include "rpc/wire.hpp"
#include "session/rpc_support.hpp"
#include "support/internals.hpp"

namespace cofab::rpc::detail {

class client_core;
class connection;

/// A message that its session could not take at once.
struct parcel : send_operation {
  parcel(handle over, unsigned on_lane, std::span<const std::byte> first, std::span<const std::byte> second,
         std::uint64_t of_call) noexcept
      : send_operation(std::move(over), on_lane, first), both{first, second} {
    size += second.size();
    tag = of_call;
    if (!second.empty()) gathered = both;
  }

  void withdraw(cancellation type) {
    withdrawn = true;
    if (cancel) cancel(*this, type);
  }

  std::array<std::span<const std::byte>, 2> both;
  output kept;  // Its bytes, unless something else keeps them.
  bool withdrawn = false;
};

/// RPC's end of one session. It reads its lanes, and hands each message to the session's client or to its connection,
/// which is the serving side. Those two, their calls and its own operations hold handles to it.
class router final : public counted {
 public:
  /// The session's router, which is made if it has none.
  static handle of(const runtime& on, const session& peer);
  ~router() override;

  [[nodiscard]] const session& peer() const noexcept { return main_; }
  [[nodiscard]] const handle& core() const noexcept { return internals::core(main_); }
  [[nodiscard]] client_core* client() const noexcept { return client_; }

  /// These two throw if the session cannot take one.
  void add_client(client_core& client);
  connection& add_server();
  void remove_client() noexcept;

  /// Waits for the lanes that it is not waiting for already.
  void listen();
  /// The connection has heard of a large call, or has made up its mind about one.
  void look_at_large_calls();
  /// Aborts the session, and fails everything on it.
  void give_up(std::error_code code, const std::string& text);

  [[nodiscard]] bool try_send(unsigned lane, std::span<const std::byte> bytes) const {
    return cofab::detail::try_send(core(), lane, bytes);
  }
  /// `then(parcel&)` runs once the send is over.
  template <class Then>
  parcel& send(unsigned lane, std::span<const std::byte> first, std::span<const std::byte> second, Then then,
               std::uint64_t tag = 0) {
    return start<parcel>(std::move(then), core(), lane, first, second, tag);
  }
  /// For a message whose fate does not matter.
  void send(unsigned lane, output message);

  /// Closes the session: within `cancel_grace` if `hurried`.
  template <class Then>
  void close(bool hurried, Then then) {
    auto& op = start<close_operation>([then](operation& /*closed*/) { then(); }, core(), true);
    if (hurried && op.cancel) op.cancel(op, cancellation::terminal);
  }
  template <class Then>
  void after(duration delay, Then then) {
    start<sleep_operation>([then](operation& /*slept*/) { then(); }, internals::core(runtime_), delay);
  }

 private:
  template <class State, class Then>
  struct own_operation final : State, cached {
    template <class... Args>
    own_operation(router& of, Then function, Args&&... args)
        : State(std::forward<Args>(args)...), holder(&of), then(std::move(function)) {
      this->finish = [](operation& base, bool invoke) {
        const std::unique_ptr<own_operation> self(static_cast<own_operation*>(&base));
        invoke ? self->then(*self) : self->holder.template as<router>().abandon();
      };
    }

    handle holder;
    Then then;
  };

  router(const runtime& on, const session& peer);
  void on_last_handle() noexcept override { delete this; }

  template <class State, class Then, class... Args>
  State& start(Then then, Args&&... args) {
    State& op = *new own_operation<State, Then>(*this, std::move(then), std::forward<Args>(args)...);
    op.start();
    return op;
  }

  void watch(unsigned lane) {
    if (!watching_[lane] && !ended_) start_watching(lane);
  }
  void start_watching(unsigned lane);
  /// Returns whether RPC goes on.
  bool survives(unsigned lane, std::error_code failure);
  void on_readable(unsigned lane, std::error_code result);
  void take_messages();
  bool take_message(unsigned lane);
  void route(unsigned lane, message&& received);
  void end(std::error_code code, const std::string& text);
  /// The io_context is going.
  void abandon() noexcept;

  runtime runtime_;
  session main_;
  client_core* client_ = nullptr;
  std::unique_ptr<connection> connection_;
  bool had_client_ = false;
  bool had_server_ = false;
  bool refused_ = false;          // The peer's server has closed.
  bool reads_call_lane_ = false;  // Only from the first large call on, as most sessions have none.
  std::array<bool, protocol::lane_count> watching_{};
  bool ended_ = false;
};

}  // namespace cofab::rpc::detail
