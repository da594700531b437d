// The seam under a session: begin a frame, send it, be handed a frame; post RMA, and hear of its completion.
#pragma once

#include <array>
#include <optional>
#include <system_error>

#include <cofab/stats.hpp>

#include "link/address.hpp"
#include "memory/domain.hpp"
#include "loop/loop.hpp"

namespace cofab::detail {

/// The reason for a link that its other end has closed.
inline constexpr const char* connection_ended =
    "the connection ended without a goodbye: the peer's process died or aborted the session, or the connection was "
    "reset";

/// RMA that a link tracks at once. A post names its slot, and so does its completion.
constexpr unsigned transfer_slots = 64;
/// RMA posts in flight, those without a completion included.
constexpr unsigned max_transfer_posts = 96;

struct local_span {
  std::byte* data;
  std::size_t size;
  void* descriptor;
};

struct remote_span {
  std::uint64_t address;
  std::size_t size;
  std::uint64_t key;
};

struct rma_post {
  static constexpr std::size_t max_spans = 4;
  /// For a write that reports nothing: a later write's completion speaks for it.
  static constexpr unsigned silent = transfer_slots;

  std::array<local_span, max_spans> local;
  std::array<remote_span, max_spans> remote;
  std::size_t local_count = 0;
  std::size_t remote_count = 0;
  unsigned slot = silent;
  bool reading = false;
  bool more = false;  // Another post follows at once.
};

struct atomic_post {
  remote_span target;
  std::uint64_t operand;
  std::uint64_t comparand;
  unsigned slot;
  bool compare;
};

/// What every kind of connection reports: only from the loop's turn, and never from inside a call made on it. A report
/// may close the connection.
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
  /// The records last until this returns. There are none in a mere sign of life.
  virtual void on_frame(std::span<const std::byte> /*records*/) {}
  /// What was refused may be tried again. RMA that is posted inside this call goes before any waiting frame.
  virtual void on_writable() {}
  /// `fetched` is an atomic's old value.
  virtual void on_transferred(unsigned /*slot*/, std::uint64_t /*fetched*/) {}

 protected:
  ~link_events() = default;
};

/// Frames arrive in the order they were sent, and after the writes posted before them. The link owns their memory, and
/// sends none that the peer has no room for. A failure shows as a refusal, and then as `on_broken`.
class link : public disposable {
 public:
  /// `traits` outlive the link.
  link(loop& owner, const domain_traits& traits) noexcept : owner_(owner), traits_(traits) {}

  [[nodiscard]] const domain_traits& traits() const noexcept { return traits_; }
  /// The index, among the transport's domains, of the one that this link is on.
  [[nodiscard]] virtual std::uint32_t nic() const noexcept = 0;
  [[nodiscard]] virtual socket_address peer() const noexcept = 0;
  /// The domain that a rail on the same path would be on; none if the link takes no rails.
  [[nodiscard]] virtual std::optional<std::uint32_t> rail_nic() const noexcept { return std::nullopt; }
  /// Only where there are rails.
  [[nodiscard]] virtual socket_address local() const noexcept { return {}; }

  /// The link counts its frames and refused posts in `counts`.
  virtual void report_to(link_events& events, session_stats& counts) noexcept {
    events_ = &events;
    counts_ = &counts;
  }

  /// Connects or accepts.
  virtual void start(std::span<const std::byte> data) = 0;
  /// How many frames the peer may have on their way, for our hello; and the same from its hello.
  [[nodiscard]] virtual std::uint32_t receives() const noexcept = 0;
  virtual void learn_peer(std::uint32_t /*receives*/, std::size_t /*frame_size*/) noexcept {}

  /// Room for at least `wanted` bytes of records, which is at most what the peer's hello allows; or none, and then
  /// `on_writable` follows. Room must be used, by `send_frame`, before the turn ends. May throw std::bad_alloc.
  virtual std::span<std::byte> begin_frame(std::size_t wanted) = 0;
  virtual void send_frame(std::size_t size) = 0;
  /// Call once a heartbeat. It gives a sign of life if there has been no other, and gives back idle buffers.
  virtual void tick() = 0;

  /// Only on a rail. If they return false, `on_writable` follows. They may throw cofab::error.
  virtual bool post_rma(const rma_post& /*post*/) { return false; }
  virtual bool post_atomic(const atomic_post& /*post*/) { return false; }

  /// On a rail that the loop itself moves bytes for: moves no more, and touches no memory in getting there. Closing
  /// one link can drive others that share its queue, so all that must stop are severed first. Closing must follow.
  virtual void sever() noexcept {}

  /// Whether the peer gets the frames that have been sent even if this end closes now.
  [[nodiscard]] virtual bool outlives_sender() const noexcept { return false; }

  /// What it counts against the limit on pinned bytes.
  [[nodiscard]] virtual std::size_t bytes_held() const noexcept { return 0; }

  /// From then on the fabric touches no memory on the link's behalf, or its peer's, and nothing more is reported.
  struct closer {
    void operator()(link* closing) const noexcept {
      closing->events_ = nullptr;
      if (closing->owner_.inherited()) return;  // It is still the parent's.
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

using link_ptr = std::unique_ptr<link, link::closer>;

template <class Link, class... Args>
std::unique_ptr<Link, link::closer> make_link(Args&&... args) {
  return std::unique_ptr<Link, link::closer>(new Link(std::forward<Args>(args)...));
}

}  // namespace cofab::detail
