#pragma once

#include <deque>
#include <list>

#include <cofab/listener.hpp>

#include "session/acceptor.hpp"
#include "session/session_core.hpp"

namespace cofab::detail {

/// Shakes hands with admitted clients in the background, so that `async_accept` sees only finished sessions.
class listener_core final : public counted, public disposable, closable, acceptor::target {
 public:
  /// A listener for each runtime, on one address. Throws cofab::error.
  static std::vector<handle> open(std::span<const std::shared_ptr<runtime_core>> runtimes, const std::string& address,
                                  const listen_options& how = {});
  /// The same for an address that has been resolved, so it never blocks. A `secret` stands in for theirs.
  static std::vector<handle> open(std::span<const std::shared_ptr<runtime_core>> runtimes,
                                  std::vector<socket_address> choices, std::string_view secret = {},
                                  const listen_options& how = {});

  void submit(accept_operation& op);
  void close() noexcept;
  /// Frees the port, and closes once the clients that have been admitted have been accepted too. They may already take
  /// their sessions to be open.
  void retire() noexcept;
  /// If it is on an RDMA NIC, its sessions may have rails on every other.
  void offer_every_device();
  /// Clients wait from `await_secret` until `replace_secret`. Only for a listener that has one loop.
  void await_secret() noexcept { acceptor_->await_key(); }
  void replace_secret(std::string_view secret) { acceptor_->replace_key(runtime_->key(secret)); }
  [[nodiscard]] const socket_address& address() const noexcept { return acceptor_->address(); }

 private:
  class handshake final : public disposable, timer, session_opener {
   public:
    handshake(listener_core& from, std::unique_ptr<connection_request>& request, std::span<const std::byte> reply);

    std::list<std::unique_ptr<handshake>>::iterator place;
    /// Drops its session, and leaves the listener.
    void close() noexcept;

   private:
    [[nodiscard]] std::optional<protocol::secret_key> key() const override { return listener_.acceptor_->key(); }
    const acceptor* enrol(attach_point& point) override;
    void on_opened() override;
    void on_not_opened(std::error_code code, std::span<const std::byte> rejection) override;
    void on_expiry() override;
    void give_up();

    listener_core& listener_;
    list<attach_point> enrolled_;  // Its session's, which can be told of no other port until it is open.
    handle session_;
  };

  listener_core(std::shared_ptr<runtime_core> runtime, std::shared_ptr<acceptor> shared);
  void on_last_handle() noexcept override;
  void shut_down() noexcept override;

  void adopt(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply) override;
  void fail(std::error_code code) noexcept override;
  void hand_over();
  void leave_port() noexcept;
  void hand_on_attachments() noexcept;

  std::shared_ptr<runtime_core> runtime_;
  std::shared_ptr<acceptor> acceptor_;
  std::size_t place_;
  std::list<std::unique_ptr<handshake>> handshakes_;
  std::deque<handle> ready_;
  list<accept_operation> accepts_;
  accept_operation* handing_ = nullptr;  // Its handler is queued, and the first of `ready_` is kept for it.
  list<attach_point> attach_points_;
  std::error_code failure_;
  bool has_port_ = true;
  bool closed_ = false;
};

}  // namespace cofab::detail
