#pragma once

#include <algorithm>

#include <cofab/detail/mesh_operations.hpp>
#include <cofab/hosts.hpp>
#include <cofab/runtime.hpp>

namespace cofab {

/// One session to every other member of a fixed list, made in whatever order they start and made again when lost. It is
/// a shared, nullable handle that stays on its runtime's thread. Once the last handle and operation are gone, the mesh
/// tells the others that it has left and lets go of its sessions.
///
/// The mesh uses lane 3 of each session. Every member throws errc::null_handle on a null mesh, unless it is noexcept.
/// When the mesh closes, pending and later operations end with errc::closed.
class mesh {
 public:
  using executor_type = asio::io_context::executor_type;

  static constexpr std::size_t max_size = 16'384;      ///< Members.
  static constexpr std::size_t max_value_size = 8192;  ///< Bytes from one member in an all-gather.

  mesh() = default;

  /// Listens at `addresses[rank]` and starts to dial the others. Every member must be given the same list, spelt the
  /// same way. Throws cofab::error.
  mesh(const runtime& on, unsigned rank, const std::vector<std::string>& addresses);

  /// As above, but takes over a listener on the same io_context, which the others reach at `addresses[rank]`. Closing
  /// either ends both.
  mesh(const runtime& on, unsigned rank, const std::vector<std::string>& addresses, listener own);

  /// Whether mpirun, mpiexec or torchrun started this process; or srun did, with others.
  [[nodiscard]] static bool launched() noexcept;

  /// Takes its rank and the addresses from the innermost launcher, and blocks until every rank has made this call. It
  /// listens on `host`, or else on an address that it picks. If the runtime has no secret, the ranks share a new one,
  /// for the mesh's sessions. It gives up after 12 times `connect_timeout`. Throws cofab::error.
  [[nodiscard]] static mesh from_launcher(const runtime& on, const std::string& host = {});

  explicit operator bool() const noexcept { return static_cast<bool>(core_); }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(core_, "mesh"); }

  /// This member's place in `addresses`.
  [[nodiscard]] unsigned rank() const;
  /// How many members there are.
  [[nodiscard]] unsigned size() const;
  /// Each member's "host:port", by rank.
  [[nodiscard]] std::vector<std::string> addresses() const;

  /// The session to a member. While the member is down, that is its last session if messages remain to be read there,
  /// and otherwise null. It is null for this member's own rank. Throws errc::out_of_range.
  [[nodiscard]] session peer(unsigned rank) const;

  /// Which members are down and why, in words; empty when all are up.
  [[nodiscard]] std::string missing() const;

  /// Waits, for as long as it takes, until every other member is up. The first time, before any collective, a member
  /// that has come and left messages to read counts too.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once.
  template <class Token = detail::default_token>
  auto async_wait_ready(Token&& token = {}) const {
    return detail::initiate<detail::mesh_ready_operation, Token>(owner(), token, core_);
  }

  /// Waits until one member is up, or gives its last session while the program is reading what remains there. Throws
  /// errc::out_of_range unless `rank` is another member's.
  ///
  /// Completes with `(std::error_code, session)`. Cancelling ends it at once.
  template <class Token = detail::default_token>
  auto async_wait_peer(unsigned rank, Token&& token = {}) const {
    require_other(rank);
    return detail::initiate<detail::yielding_session<detail::mesh_peer_operation>, Token>(owner(), token, core_, rank);
  }

  /// The oldest event not yet taken. Beyond 16 unread events of one member, its oldest go, a pair at a time; a restart
  /// among them shows in its next up event.
  ///
  /// Completes with `(std::error_code, mesh_event)`. Cancelling ends it at once and loses nothing.
  template <class Token = detail::default_token>
  auto async_next_event(Token&& token = {}) const {
    return detail::initiate<detail::mesh_event_operation, Token>(owner(), token, core_);
  }

  /// Waits until every member has called it. Members must make their collective calls, this, `async_all_gather` and
  /// `async_broadcast`, in the same order. It waits for members that have not yet been up, and fails with
  /// errc::member_lost if one is lost, or has been since the last collective. After that error the order starts afresh
  /// on every member.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once if nothing has been sent. Otherwise terminal
  /// cancellation ends it at once and counts as a loss, though no session closes, and other kinds do nothing.
  template <class Token = detail::default_token>
  auto async_barrier(Token&& token = {}) const {
    return detail::initiate<detail::collective_operation, Token>(owner(), token, core_);
  }

  /// Gives every member's value, by rank. `value` is copied in this call; more than `max_value_size` bytes end in
  /// errc::message_too_large.
  ///
  /// Completes with `(std::error_code, std::vector<std::vector<std::byte>>)`. Fails and cancels as `async_barrier`.
  template <class Token = detail::default_token>
  auto async_all_gather(detail::byte_source value, Token&& token = {}) const {
    const auto kept = detail::for_the_cpu(value.bytes).first(std::min(value.bytes.size(), max_value_size + 1));
    return detail::initiate<detail::gather_operation, Token>(owner(), token, core_,
                                                             std::vector<std::byte>(kept.begin(), kept.end()));
  }

  /// Copies the bytes of `root`'s regions into every other member's. A list counts as one run of bytes, so the members'
  /// lists need only the same total. The regions need no remote access, and may be on a GPU. Success means that this
  /// member has all the bytes. After a failure the regions may hold any part of them, and nothing more lands.
  ///
  /// Nothing is written, and every member fails, if they differ in the root or the total, or if one's regions are
  /// null, another runtime's, or (other than at the root) read-only or overlapping. That does not count as a loss. The
  /// code is errc::invalid_argument, errc::access_denied, errc::null_handle, errc::foreign_region or
  /// errc::out_of_range. A member that cannot go on later, as when its GPU fails, gets that code itself and counts as
  /// lost.
  ///
  /// A receiver registers its memory a second time as the bytes come, about 64 MiB at once, which on an RDMA NIC counts
  /// towards `ulimit -l`. Stopping a failed broadcast can close rails, which open again.
  ///
  /// Completes with `(std::exception_ptr)`, which holds a cofab::error that names the member at fault. Otherwise it
  /// fails and cancels as `async_barrier`.
  template <class Token = detail::default_token>
  auto async_broadcast(unsigned root, std::vector<region> regions, Token&& token = {}) const {
    return detail::initiate<detail::broadcast_operation, Token>(owner(), token, core_, root, std::move(regions));
  }

  /// As above, for one region.
  template <std::same_as<region> Region, class Token = detail::default_token>
  auto async_broadcast(unsigned root, Region memory, Token&& token = {}) const {
    return async_broadcast(root, std::vector<region>{std::move(memory)}, std::forward<Token>(token));
  }

  /// Stops listening and dialling, tells the others that this member has left, and closes every session as
  /// `session::async_close` does. The result is the first failure among those.
  ///
  /// Completes with `(std::error_code)`. Terminal cancellation aborts what is still open; other kinds do nothing.
  template <class Token = detail::default_token>
  auto async_close(Token&& token = {}) const {
    return detail::initiate<detail::mesh_close_operation, Token>(owner(), token, core_);
  }

  /// Closes now and aborts every session, so that the others see this member as lost. Does nothing on a null mesh.
  void abort() const;

 private:
  friend struct detail::internals;
  [[nodiscard]] detail::loop& owner() const { return core_.checked("mesh").owner(); }
  void require_other(unsigned rank) const;

  detail::handle core_;
};

}  // namespace cofab
