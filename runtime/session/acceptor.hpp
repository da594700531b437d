#pragma once

#include <deque>

#include "session/runtime_core.hpp"

namespace cofab::detail {

/// One listening address. It judges clients on its first runtime's thread, and passes those that it admits to its
/// listeners in turn, each on its own thread. A link that joins a session goes to that session, so with no listeners it
/// takes only those.
class acceptor final : public std::enable_shared_from_this<acceptor>, closable {
 public:
  class target {
   public:
    virtual void adopt(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply) = 0;
    /// No more clients will come.
    virtual void fail(std::error_code code) noexcept = 0;

   protected:
    ~target() = default;
  };

  /// Throws cofab::error.
  acceptor(runtime_core& first, std::vector<socket_address> choices, const std::optional<protocol::secret_key>& key,
           bool shares_port = false);
  acceptor(const acceptor&) = delete;
  acceptor& operator=(const acceptor&) = delete;
  ~acceptor() { acceptor::shut_down(); }

  [[nodiscard]] const socket_address& address() const noexcept { return address_; }
  [[nodiscard]] const std::optional<protocol::secret_key>& key() const noexcept { return admission_.key(); }
  /// Requests wait from `await_key` until `replace_key`.
  void await_key() noexcept { held_.emplace(); }
  void replace_key(const std::optional<protocol::secret_key>& key);
  /// Where it takes attachments, on the port of `address`.
  [[nodiscard]] const std::vector<nic_address>& hosts() const noexcept { return hosts_; }

  /// Chooses the `hosts`. One that is bound to an address listens on other NICs only with `every_nic`.
  void listen_for_attachments(runtime_core& first, bool every_nic);

  /// Only before any of the loops runs. Returns the place to leave.
  std::size_t join(std::shared_ptr<loop> home, target& listener);
  /// On the listener's own thread. The last to leave stops the listening.
  void leave(std::size_t place) noexcept;

 private:
  using requests = std::vector<std::unique_ptr<connection_request>>;

  struct place {
    place(std::shared_ptr<loop> on, target& who) noexcept : home(std::move(on)), listener(&who) {}

    std::shared_ptr<loop> home;
    std::atomic<target*> listener;  // Null once it has left, and followed only on its own thread.
  };

  std::unique_ptr<listening_point> listen(transport& links, const socket_address& address, request_handler then) const;
  void shut_down() noexcept override;
  /// Returns whether it has taken the request.
  bool route_attachment(std::unique_ptr<connection_request>& request);
  void on_request(std::unique_ptr<connection_request> request);
  void on_failure(std::error_code code, const std::string& reason);
  void note_refusal(const connection_request& request, std::string_view reason) const;
  void pass_on(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply);

  std::weak_ptr<runtime_core> first_;
  std::shared_ptr<loop> home_;
  protocol::server_handshake admission_;
  bool refuses_devices_;  // It has no secret, and does not trust the network.
  bool shares_port_;
  std::shared_ptr<session_directory> directory_;
  std::vector<std::unique_ptr<listening_point>> points_;
  std::optional<requests> held_;  // While the key is awaited.
  socket_address address_;
  std::vector<nic_address> hosts_;
  std::deque<place> places_;
  std::atomic<std::size_t> open_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace cofab::detail
