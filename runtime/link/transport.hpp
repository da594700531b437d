// Where a runtime gets its links.
#pragma once

#include <chrono>
#include <functional>

#include <cofab/error.hpp>

#include "link/frame_link.hpp"
#include "link/interface_watch.hpp"
#include "link/rail_link.hpp"

namespace cofab::detail {

/// A client that waits for an answer. Destroying it rejects the client. It may move to another runtime's thread.
class connection_request {
 public:
  virtual ~connection_request() = default;

  [[nodiscard]] virtual std::span<const std::byte> data() const noexcept = 0;
  [[nodiscard]] virtual socket_address peer() const noexcept = 0;
  virtual void reject(std::span<const std::byte> data) noexcept = 0;

  bool took_last_fd = false;  // So it must be rejected at once.
  bool on_device = false;     // Its link would be on an RDMA device.
};

using request_handler = std::function<void(std::unique_ptr<connection_request>)>;

/// How long a listener rests when it cannot accept for lack of fds.
constexpr std::chrono::milliseconds pause_without_fds{50};

/// Destroying it stops listening.
class listening_point {
 public:
  virtual ~listening_point() = default;
  [[nodiscard]] virtual socket_address address() const noexcept = 0;

  /// Which of its clients' links would be on an RDMA device.
  enum class share : std::uint8_t { none, some, all };
  share on_devices = share::none;

  /// Called if it can take no more clients, ever. It must not destroy this.
  std::function<void(std::error_code, const std::string& reason)> on_failure;
};

struct dial_request {
  socket_address peer;
  socket_address source{};  // Without one, the route decides.
  bool isolated = false;    // The link is on a domain where nothing is registered, and is good only for being rejected.
};

/// A local address that a rail could use.
struct nic_address : interface_address {
  std::uint32_t nic = 0;
};

/// Everything here throws cofab::error.
class transport {
 public:
  virtual ~transport() = default;

  virtual std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) = 0;
  /// On a port that other such listeners may have too.
  virtual std::unique_ptr<listening_point> listen_shared(const socket_address& /*address*/,
                                                         request_handler /*on_request*/) {
    throw error(errc::not_supported, "this provider cannot share a port: leave reuse_port unset");
  }

  /// Takes the request over on success; from then on it can no longer be given a reason.
  virtual link_ptr<frame_link> accept(std::unique_ptr<connection_request>& request) = 0;

  /// Whether a link to there would be on an RDMA device.
  virtual bool reaches_by_device(const socket_address& /*peer*/) { return false; }
  /// Work that may block, to be done on another thread before `dial`; empty if there is none.
  virtual std::function<void()> preparation(const dial_request& /*wanted*/) { return {}; }
  virtual link_ptr<frame_link> dial(const dial_request& wanted) = 0;

  /// As `accept` and `dial`, for a session whose frame link has a `rail_nic`.
  virtual link_ptr<rail_link> accept_rail(std::unique_ptr<connection_request>& /*request*/, rail_frames /*size*/) {
    throw error(errc::not_supported, "this provider has no rails");
  }
  virtual link_ptr<rail_link> dial_rail(const dial_request& /*wanted*/, rail_frames /*size*/) {
    throw error(errc::not_supported, "this provider has no rails");
  }

  /// All but loopback and link-local ones.
  virtual std::vector<nic_address> addresses() { return {}; }
  /// Null if the addresses are not the kernel's.
  virtual std::shared_ptr<interface_watch> watch_interfaces() { return nullptr; }
};

class registry;

/// The NICs that one runtime, or one group of them, has opened.
class network {
 public:
  virtual ~network() = default;

  [[nodiscard]] virtual std::vector<std::shared_ptr<domain>> domains() const = 0;
  /// Called once for each runtime, numbered from 0.
  virtual std::unique_ptr<transport> attach(loop& owner, std::shared_ptr<registry> memory, std::size_t member) = 0;
};

}  // namespace cofab::detail
