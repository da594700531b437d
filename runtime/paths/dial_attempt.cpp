#include "paths/dial_attempt.hpp"

namespace cofab::detail {

void dial_attempt::guarded(auto step) {
  try {
    step();
  } catch (const std::runtime_error& cause) {
    fail(cause.what());
  } catch (const std::bad_alloc&) {
    fail("out of memory");
  }
}

dial_attempt::dial_attempt(path_host& host, transport& links, const protocol::attach_handshake& handshake, path& to,
                           protocol::attachment as, duration limit)
    : timer(host.owner), route(to), which(as), host_(host), handshake_(handshake) {
  expire_after(limit);
  const dial_request wanted{.peer = to.remote, .source = to.routed ? socket_address() : to.local};
  const auto connect = [this, &links, wanted](const std::exception_ptr& unprepared) {
    guarded([&] {
      if (unprepared) std::rethrow_exception(unprepared);
      if (which.purpose == protocol::attachment::use::frames) {
        link_ = links.dial(wanted);
      } else {
        link_ = links.dial_rail(wanted, frames_for(which.purpose));
      }
      link_->report_to(*this, host_.stats);
      link_->start(handshake_.request(which));
    });
  };
  guarded([&] {
    std::function<void()> work = links.preparation(wanted);
    work ? preparation_.run(owner(), std::move(work), connect) : connect(nullptr);
  });
}

void dial_attempt::fail(std::string_view reason) {
  failure_ = reason;
  preparation_.disown();
  link_.reset();
  stop();
  host_.wake();
}

void dial_attempt::on_connected(std::span<const std::byte> data) {
  if (!handshake_.is_reply(data, which)) return fail("what answered is not the session's peer");
  link_->learn_peer(host_.terms().peer.receives, host_.terms().peer.frame_size);
  route.has_worked = true;
  stop();
  host_.wake();
}

void dial_attempt::on_rejected(std::span<const std::byte> data) {
  const auto reply = protocol::handshake::decode(data);
  refused_ = !reply || reply->reason != protocol::refusal::busy;
  fail(refused_ ? "the connection was refused" : "the peer is at one of its limits");
}

}  // namespace cofab::detail
