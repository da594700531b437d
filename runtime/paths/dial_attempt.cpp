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

dial_attempt::dial_attempt(session_context& context, transport& links, const protocol::attach_handshake& handshake,
                           path& to, protocol::attachment as, duration limit)
    : timer(context.owner), route(to), which(as), context_(context), handshake_(handshake) {
  expire_after(limit);
  const dial_request wanted{.peer = to.remote,
                            .source = to.routed ? socket_address() : to.local,
                            .for_rail = as.purpose == protocol::attachment::use::rail};
  const auto connect = [this, &links, wanted](const std::exception_ptr& unprepared) {
    guarded([&] {
      if (unprepared) std::rethrow_exception(unprepared);
      link_ = links.dial(wanted);
      link_->report_to(*this, context_.stats);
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
  context_.wake();
}

void dial_attempt::on_connected(std::span<const std::byte> data) {
  if (!handshake_.is_reply(data, which)) return fail("what answered is not the session's peer");
  link_->learn_peer(context_.peer.receives, context_.peer.frame_size);
  route.has_worked = true;
  stop();
  context_.wake();
}

void dial_attempt::on_rejected(std::span<const std::byte> data) {
  const auto reply = protocol::handshake::decode(data);
  refused_ = !reply || reply->reason != protocol::refusal::busy;
  fail(refused_ ? "the connection was refused" : "the peer is at one of its limits");
}

}  // namespace cofab::detail
