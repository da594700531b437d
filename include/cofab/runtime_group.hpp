#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <cofab/runtime.hpp>

namespace cofab {
namespace rpc {
class server_group;
}

/// Where a group's threads run.
enum class affinity : std::uint8_t {
  any_cpu,       ///< Wherever the kernel puts them.
  one_cpu_each,  ///< Thread n stays on the nth CPU that the creating thread may use; `taskset` chooses which those are.
};

/// Several runtimes, each with an io_context and a thread of its own. They share their NICs and their regions: one that
/// any of them allocates may be used by all, and its descriptor is good on a session with any of them.
///
/// From libfabric 1.18 on tcp, and 1.19 on RDMA NICs, each thread has a domain of its own, and a region then counts
/// against `ulimit -l` once for each thread. Past 64 domains on RDMA NICs, threads share them.
///
/// Small messages and transfers take no lock of cofab's, except on a thread's first use of a region. Threads that share
/// one remote_region share its reference count, so decode a copy on each.
class runtime_group {
 public:
  /// Opens the NICs, and starts no thread yet. `max_pinned_bytes` is for the whole group, and the other limits for each
  /// runtime. Throws cofab::error as a runtime does; for fewer threads than 1 or more than 1,024; and for more than
  /// there are CPUs to keep them on, or contexts in a scalable endpoint.
  explicit runtime_group(std::size_t threads, const options& settings = {}, affinity placement = affinity::any_cpu);
  runtime_group(const runtime_group&) = delete;
  runtime_group& operator=(const runtime_group&) = delete;
  ~runtime_group();

  /// How many threads, and so runtimes, it has.
  [[nodiscard]] std::size_t size() const noexcept;

  /// One thread's runtime. During `run`, other threads may call only its `allocate`, `register_memory`, `settings` and
  /// `get_executor`. Throws errc::out_of_range.
  [[nodiscard]] const runtime& operator[](std::size_t index) const;

  /// Listens on one address, with a listener for each runtime. Those that are open get the clients in turn. Call it
  /// before `run`. Throws cofab::error.
  [[nodiscard]] std::vector<listener> listen(const std::string& address, const listen_options& how = {});

  /// Calls `body(index)` on every thread at once, of which the caller's is number 0, and runs the coroutines. If one
  /// throws, or `stop` is called, the others are cancelled. Once all have returned, listeners close, and sessions
  /// deliver what was sent and close. Other coroutines then have `cancel_grace` to finish. Work that one of them has
  /// given to another thread may go on, and that coroutine is never resumed.
  ///
  /// Rethrows the first exception to leave a body or a completion handler, other than a std::system_error from a body
  /// after the stop. A group runs once.
  void run(const std::function<asio::awaitable<void>(std::size_t index)>& body);

  /// Cancels the bodies. Any thread may call it, but not a signal handler: use an asio::signal_set.
  void stop() const;

  /// The whole group's statistics, given those of each runtime. What they share is counted once.
  [[nodiscard]] static runtime_stats sum(std::span<const runtime_stats> each);

 private:
  friend class rpc::server_group;
  /// Throws errc::closed, naming the call.
  void require_not_run(std::string_view call) const;

  class core;
  std::unique_ptr<core> core_;
};

}  // namespace cofab
