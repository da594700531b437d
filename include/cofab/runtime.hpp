#pragma once

#include <cofab/detail/runtime_operations.hpp>
#include <cofab/listener.hpp>
#include <cofab/options.hpp>

namespace cofab {

/// Opens the NICs and runs their sessions on an io_context that one thread runs. It is a shared handle: copies name
/// the same runtime, and its sessions and listeners keep it alive.
class runtime {
 public:
  using executor_type = asio::io_context::executor_type;

  /// Throws cofab::error for a bad option, an unknown provider or NIC, or io_uring asked for and denied.
  explicit runtime(asio::io_context& io, const options& settings = {});
  // No move: a runtime is never null.
  runtime(const runtime&) = default;
  runtime& operator=(const runtime&) = default;
  ~runtime() = default;

  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(owner()); }

  /// Listens on "host:port" or "[v6]:port". Port 0 picks one; "0.0.0.0" and "[::]" are the wildcards. A host name is
  /// resolved inside this call. Throws cofab::error.
  [[nodiscard]] listener listen(const std::string& address, const listen_options& how = {}) const;

  /// Resolves the address, connects and shakes hands, all within `connect_timeout`.
  ///
  /// Completes with `(std::error_code, session)`. Cancelling ends it at once. With the default token, alone or under
  /// `within`, a failure is thrown as a cofab::error that names the address and the cause.
  template <class Token = detail::default_token>
  auto async_connect(std::string address, Token&& token = {}) const {
    return detail::initiate<detail::yielding_session<detail::connect_operation>, Token>(owner(), token, core_,
                                                                                        std::move(address));
  }

  /// Zeroed, page-aligned memory, registered with every NIC. Throws cofab::error.
  [[nodiscard]] region allocate(std::size_t size, access rights = access::local) const;

  /// Zeroed memory on that GPU, as CUDA numbers them. It loads the driver if need be, and blocks as `cudaMalloc` does.
  /// Throws cofab::error.
  [[nodiscard]] region allocate_on(int gpu, std::size_t size, access rights = access::local) const;

  /// Registers the caller's memory, the host's or a GPU's, with every NIC. `owner` is released once no peer can touch
  /// the memory. Without one, nothing touches it from the moment the region's last handle has gone, which can cost
  /// sessions their rails. Throws cofab::error.
  [[nodiscard]] region register_memory(std::span<std::byte> memory, access rights = access::local,
                                       std::shared_ptr<void> owner = {}) const;

  /// Waits on the runtime's own timers, which are lighter than an asio::steady_timer.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once.
  template <class Rep, class Period, class Token = detail::default_token>
  auto async_sleep(std::chrono::duration<Rep, Period> length, Token&& token = {}) const {
    return detail::initiate<detail::sleep_operation, Token>(owner(), token, core_, detail::clamped(length));
  }

  /// Waits for the GPU work that an operation on this region would wait for. Peers' reads and writes do not wait for
  /// your streams, so await this before you tell a peer that the memory is ready.
  ///
  /// Completes with `(std::error_code)`. Cancelling ends it at once.
  template <class Token = detail::default_token>
  auto async_wait_ready(region memory, Token&& token = {}) const {
    return detail::initiate<detail::ready_operation, Token>(owner(), token, core_, std::move(memory));
  }

  /// The clock behind `async_sleep` and `within`.
  [[nodiscard]] std::chrono::steady_clock::time_point now() const noexcept { return detail::now(owner()); }

  /// The options in force, with every field set except `secret`, `auth_key` and those left to the runtime's choice.
  [[nodiscard]] options settings() const;

  /// The sums over every session that it has had, and its own figures.
  [[nodiscard]] runtime_stats stats() const;

 private:
  friend struct detail::internals;
  explicit runtime(std::shared_ptr<detail::runtime_core> core) noexcept : core_(std::move(core)) {}

  [[nodiscard]] detail::loop& owner() const noexcept;

  std::shared_ptr<detail::runtime_core> core_;
};

}  // namespace cofab
