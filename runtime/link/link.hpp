// What every connection to a peer has in common. A session's records travel on a frame link, and its RMA on rail links.
#pragma once

#include <system_error>

#include <cofab/stats.hpp>

#include "link/address.hpp"
#include "loop/loop.hpp"
#include "memory/domain.hpp"

namespace cofab::detail {

/// The reason for a link that its other end has closed.
inline constexpr const char* connection_ended =
    "the connection ended without a goodbye: the peer's process died or aborted the session, or the connection was "
    "reset";

/// A connection reports only from the loop's turn, and never from inside a call made on it. A report may close it.
class connection_events {
 public:
  virtual void on_connected(std::span<const std::byte> data) = 0;
  /// The peer's connection manager said no; `data` is what it gave with that, if anything.
  virtual void on_rejected(std::span<const std::byte> data) = 0;
  /// Follows every frame that arrived. Once connected, errc::unreachable blames the path and not the peer.
  virtual void on_broken(std::error_code code, std::string_view reason) = 0;

 protected:
  ~connection_events() = default;
};

/// By itself, it ignores what a link carries.
class link_events : public connection_events {
 public:
  /// The records last until this returns. A frame without any is only a sign of life.
  virtual void on_frame(std::span<const std::byte> /*records*/) {}
  /// What the link refused may be tried again.
  virtual void on_writable() {}

 protected:
  ~link_events() = default;
};

/// A link that has failed first refuses what it is given, and then reports `on_broken`.
class link : public disposable {
 public:
  /// `traits` outlive the link.
  link(loop& owner, const domain_traits& traits) noexcept : owner_(owner), traits_(traits) {}

  [[nodiscard]] const domain_traits& traits() const noexcept { return traits_; }
  /// The index, among the transport's domains, of the one that this link is on.
  [[nodiscard]] virtual std::uint32_t nic() const noexcept = 0;
  [[nodiscard]] virtual socket_address peer() const noexcept = 0;
  /// Valid only where there are rails.
  [[nodiscard]] virtual socket_address local() const noexcept { return {}; }

  /// The link counts its frames and refused posts in `counts`.
  virtual void report_to(link_events& events, session_stats& counts) noexcept {
    events_ = &events;
    counts_ = &counts;
  }

  /// Connects or accepts.
  virtual void start(std::span<const std::byte> data) = 0;
  /// From the peer's hello: how many frames may be on their way to it, and how large each may be.
  virtual void learn_peer(std::uint32_t /*receives*/, std::size_t /*frame_size*/) noexcept {}
  /// Call once a heartbeat. It gives a sign of life if there has been no other, and gives back idle buffers.
  virtual void tick() = 0;

  /// What it counts against the limit on pinned bytes.
  [[nodiscard]] virtual std::size_t bytes_held() const noexcept { return 0; }

  /// From then on the fabric touches no memory on the link's behalf, or its peer's, and nothing more is reported.
  struct closer {
    void operator()(link* closing) const noexcept {
      closing->events_ = nullptr;
      if (closing->owner_.inherited()) return;  // It is still the parent process's.
      {
        const access_gate::pass touching(closing->owner_.gate);
        closing->close();
      }
      closing->owner_.dispose(std::unique_ptr<link>(closing));
    }
  };

 protected:
  virtual void close() noexcept = 0;

  loop& owner_;
  const domain_traits& traits_;
  link_events* events_ = nullptr;  // Null once closed.
  session_stats* counts_ = nullptr;
};

template <class Link>
using link_ptr = std::unique_ptr<Link, link::closer>;

template <class Link, class... Args>
link_ptr<Link> make_link(Args&&... args) {
  return link_ptr<Link>(new Link(std::forward<Args>(args)...));
}

}  // namespace cofab::detail
