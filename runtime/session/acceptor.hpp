#pragma once

#include <deque>

#include "session/runtime_core.hpp"

namespace cofab::detail {

/// One listening address. It judges clients on its first runtime's thread, and passes those that it admits to its
/// listeners in turn, each on its own thread.
class acceptor final : public std::enable_shared_from_this<acceptor>, closable {
 public:
  class target {
   public:
    virtual void adopt(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply) = 0;

   protected:
    ~target() = default;
  };

  /// Throws cofab::error.
  acceptor(runtime_core& first, const std::string& address);

  [[nodiscard]] const socket_address& address() const noexcept { return address_; }

  /// Only before any of the loops runs. Returns the place to leave.
  std::size_t join(std::shared_ptr<loop> home, target& listener);
  /// On the listener's own thread. The last to leave stops the listening.
  void leave(std::size_t place) noexcept;

 private:
  struct place {
    place(std::shared_ptr<loop> on, target& who) noexcept : home(std::move(on)), listener(&who) {}

    std::shared_ptr<loop> home;
    std::atomic<target*> listener;  // Null once it has left, and followed only on its own thread.
  };

  void shut_down() noexcept override;
  void on_request(std::unique_ptr<connection_request> request);
  void pass_on(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply);

  std::shared_ptr<loop> home_;
  protocol::server_handshake admission_;
  std::unique_ptr<listening_point> point_;
  socket_address address_;
  std::deque<place> places_;
  std::atomic<std::size_t> open_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace cofab::detail
