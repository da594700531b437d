#pragma once

#include <cofab/rpc/caller.hpp>
#include <cofab/runtime.hpp>

namespace cofab::rpc {

/// How a channel waits for servers, and when it sends a call again.
struct channel_options {
  /// How long a call waits for some server to be ready. Default: until its deadline, or `peer_timeout` if it has none.
  std::optional<std::chrono::milliseconds> max_wait{};
  /// Methods to take as repeat::safe, for calls that are made by name.
  std::vector<std::string> safe_to_repeat{};
  /// How many times such a call may lose its session before it fails.
  unsigned max_attempts = 3;
  /// Runs around each call.
  rpc::hook hook{};
  /// How old a name's addresses may be before a call has them looked up again. A server's failure does that sooner.
  /// A lookup that fails changes nothing.
  std::chrono::milliseconds lookup_interval = std::chrono::seconds(10);
};

/// Makes calls to whichever of its servers is up and least busy, or has their key. Every address of a name is a server.
/// It connects when a call needs it to, and again after a failure. Once the last handle and call are gone, it closes
/// its sessions, which until then keep `io_context::run` going.
///
/// A server is left out once three calls have timed out or been cancelled there, each after 5 ms or more, with no
/// answer in between. One call probes it after a second, and the pause doubles up to 30 s. Any answer brings it back.
/// It is still used when no other server is up.
class channel : public caller {
 public:
  channel() = default;
  /// Each address is "host:port". Throws errc::invalid_address and errc::invalid_option.
  channel(const runtime& on, const std::vector<std::string>& addresses, const channel_options& settings = {});
  /// As above, for a list in braces.
  channel(const runtime& on, std::initializer_list<std::string_view> addresses, const channel_options& settings = {})
      : channel(on, std::vector<std::string>(addresses.begin(), addresses.end()), settings) {}
  /// As above, for one address.
  channel(const runtime& on, std::string_view address, const channel_options& settings = {})
      : channel(on, std::vector{std::string(address)}, settings) {}

  /// Replaces the addresses. Servers that stay keep their sessions, and those that go finish their calls first. With
  /// none, calls wait. It never blocks. Throws errc::invalid_address, and then changes nothing.
  void set_addresses(const std::vector<std::string>& addresses) const;
  /// As above, for a list in braces.
  void set_addresses(std::initializer_list<std::string_view> addresses) const {
    set_addresses(std::vector<std::string>(addresses.begin(), addresses.end()));
  }

  /// The sessions that are open now, for their statistics.
  [[nodiscard]] std::vector<session> peers() const;

  /// Ends pending and later calls with errc::closed, and closes the sessions.
  void close() const;
};

}  // namespace cofab::rpc
