#pragma once

#include <list>

#include <cofab/detail/connect_operations.hpp>

#include "session/session_core.hpp"

namespace cofab::detail {

/// Admits clients and shakes hands with them in the background, so that `async_accept` sees only finished sessions.
class listener_core final : public counted, resident {
 public:
  /// Throws cofab::error.
  static handle open(std::shared_ptr<runtime_core> runtime, const std::string& address);

  void submit(accept_operation& op);
  void close() noexcept;
  [[nodiscard]] const socket_address& address() const noexcept { return address_; }

 private:
  class handshake final : timer, session_opener {
   public:
    handshake(listener_core& from, std::unique_ptr<connection_request>& request, std::span<const std::byte> reply);

    std::list<handshake>::iterator place;

   private:
    void on_opened() override;
    void on_not_opened(std::error_code code, std::span<const std::byte> rejection) override;
    void on_expiry() override;

    listener_core& listener_;
    handle session_;
  };

  explicit listener_core(std::shared_ptr<runtime_core> runtime);
  ~listener_core() override = default;
  void on_last_handle() noexcept override;
  void shut_down() noexcept override;

  void on_request(std::unique_ptr<connection_request> request);
  void adopt(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply);
  void hand_over();

  std::shared_ptr<runtime_core> runtime_;
  protocol::server_handshake admission_;
  std::unique_ptr<listening_point> point_;
  socket_address address_;
  std::list<handshake> handshakes_;
  std::deque<handle> ready_;
  list<accept_operation> accepts_;
  bool closed_ = false;
};

}  // namespace cofab::detail
