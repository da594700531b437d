#pragma once

#include <cofab/detail/rpc_group.hpp>
#include <cofab/runtime_group.hpp>

namespace cofab::rpc {

/// A server on each thread of a group: a shared handle that any thread may copy. Dropping the last one closes them.
/// Set it up before the group runs, since afterwards the constructor, `add` and `serve` throw errc::closed.
class server_group {
 public:
  /// The limits hold for all the threads together. Each thread has a copy of the hook. Throws errc::invalid_option.
  explicit server_group(runtime_group& on, const server_options& settings = {});
  // No move: it is never null.
  server_group(const server_group&) = default;
  server_group& operator=(const server_group&) = default;
  ~server_group() = default;

  /// As `server::add`, by a name or a declaration. Each thread has a copy of the handler, and they run at once.
  template <class Method, std::copy_constructible Handler>
  void add(const Method& which, const Handler& handler) const {
    group_->require_not_run("server_group::add");
    for (std::size_t index = 0; index < group_->size(); ++index) (*this)[index].add(which, handler);
  }

  /// One thread's server, for a handler that has state of that thread's. Throws errc::out_of_range.
  [[nodiscard]] const server& operator[](std::size_t index) const;

  /// Listens, and gives the clients to the threads in turn. Returns the address, as `listener::address` has it. Throws
  /// cofab::error.
  std::string serve(const std::string& address, const listen_options& how = {}) const;

  /// Runs the group until SIGTERM or SIGINT comes or the program drains or closes it. Then it drains for at most
  /// `grace`, and closes. Returns whether the calls ended and the clients acknowledged in that time. Throws as
  /// `runtime_group::run` does.
  bool run(std::chrono::milliseconds grace = std::chrono::seconds(10)) const;

  /// As `server::async_drain`, for every thread. Any thread may start it, and the group's own may put it
  /// `within` a limit.
  template <class Token = detail::default_token>
  auto async_drain(Token&& token = {}) const {
    return asio::async_initiate<Token, void(detail::asio_code)>(
        detail::group_drain_initiation{servers_, (*this)[0].get_executor()}, token);
  }

  /// As `server::close`, which each thread does when it next can. Any thread may call it.
  void close() const;

  /// The sums over every thread. Any thread may call it, and it waits for none.
  [[nodiscard]] server_stats stats() const;

 private:
  runtime_group* group_;
  std::shared_ptr<const detail::server_set> servers_;
};

}  // namespace cofab::rpc
