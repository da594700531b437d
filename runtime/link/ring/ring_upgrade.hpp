#pragma once

#include <optional>

#include "link/frame_link.hpp"
#include "link/ring/ring_exchange.hpp"
#include "memory/registry.hpp"

namespace cofab::detail {

/// One session's attempt to move to a ring. Whatever goes wrong, the session can stay where it is, unless one side
/// takes nothing but a ring.
class ring_upgrade {
 public:
  /// Adds what it has to say to `ours`, the tail of this side's hello.
  ring_upgrade(loop& owner, const settings& config, registry& memory, const socket_address& peer,
               protocol::hello_tail& ours) noexcept;

  /// The dialler's first step, before its hello.
  void invite();
  /// The acceptor's step, on the dialler's hello. Returns the ring if it has passed one.
  link_ptr<frame_link> answer(const protocol::hello_tail& theirs);
  /// The dialler's second step, on the acceptor's hello. Without a ring, throws cofab::error if either side needs one.
  link_ptr<frame_link> collect(const protocol::hello_tail& theirs);

 private:
  void attempt(auto step);

  loop& owner_;
  const settings& config_;
  registry& memory_;
  socket_address peer_;
  protocol::hello_tail& ours_;
  std::optional<ring_invitation> invitation_;
  std::error_code failure_;
};

}  // namespace cofab::detail
