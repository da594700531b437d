#pragma once

#include <cofab/error.hpp>

#include "link/frame_writer.hpp"
#include "memory/registry.hpp"
#include "protocol/liveness.hpp"
#include "support/settings.hpp"

namespace cofab::detail {

/// What a session's handshake has settled.
struct agreed_terms {
  const domain_traits* traits = nullptr;  // Of the frame link.
  std::uint32_t nic = 0;
  std::uint32_t rail_nic = 0;  // Differs where rails are of another kind than the frame link.
  protocol::hello peer{};
  bool several_paths = false;
  duration heartbeat{};
};

/// What paths need of the session that they serve. They never call the session: one that has more to do calls `wake`,
/// and one that cannot go on throws or calls `fail`. The session acts on that at the end of the turn.
class path_host {
 public:
  path_host(const path_host&) = delete;
  path_host& operator=(const path_host&) = delete;

  void wake() noexcept {
    woken_ = true;
    owner.defer(pump_);
  }
  void fail(std::error_code cause) noexcept {
    if (!failure_) failure_ = cause;
    wake();
  }

  /// For a caller that cannot throw: running out of memory in `step` fails the session.
  template <class Step>
  void attempt(Step step) noexcept {
    try {
      step();
    } catch (const std::bad_alloc&) {
      fail(errc::out_of_resources);
    }
  }
  template <class Record>
  void send(const Record& record, std::uint8_t lane = 0) noexcept {
    attempt([&] { frames.write(record, lane); });
  }

  [[nodiscard]] const agreed_terms& terms() const noexcept { return terms_; }
  [[nodiscard]] const domain_traits& rail_traits() const noexcept { return memory->traits(terms_.rail_nic); }
  /// Whether a rail could be on that domain. A session's rails share its provider.
  [[nodiscard]] bool could_use(std::uint32_t other_nic) const noexcept {
    return memory->traits(other_nic).provider == terms_.traits->provider;
  }

  /// How often a path is checked, where there are several.
  [[nodiscard]] duration probe_interval() const noexcept { return protocol::probe_interval(terms_.heartbeat); }
  /// A silence of this many checks may be only one lost packet.
  [[nodiscard]] unsigned checks_for_resend() const noexcept {
    return protocol::checks_for_resend(rail_traits().resend_delay, terms_.heartbeat);
  }

  frame_writer frames;
  session_stats stats;
  loop& owner;
  const settings& config;
  const std::shared_ptr<registry>& memory;

 protected:
  path_host(loop& on, const settings& chosen, const std::shared_ptr<registry>& domains, deferred_work& pump) noexcept
      : frames(on, pump), owner(on), config(chosen), memory(domains), pump_(pump) {}
  ~path_host() = default;

  deferred_work& pump_;
  bool woken_ = false;
  std::error_code failure_;
  agreed_terms terms_;
};

}  // namespace cofab::detail
