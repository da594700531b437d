#include "fabric/posting.hpp"

#include <rdma/fi_atomic.h>

#include "fabric/rma_message.hpp"
#include "link/interfaces.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

void prepare(std::span<context> contexts, completion_sink& sink, context::kind what) noexcept {
  std::uint8_t slot = 0;
  for (context& next : contexts) next = {.sink = &sink, .what = what, .slot = slot++};
}

}  // namespace

posting_endpoint::posting_endpoint(std::shared_ptr<completion_queue> queue) : queue_(std::move(queue)) {
  prepare(receives_, *this, context::kind::receive);
  prepare(sends_, *this, context::kind::send);
  prepare(transfers_, *this, context::kind::transfer);
  end_.sink = this;
  queue_->attach(*this);
}

void posting_endpoint::close_endpoint() {
  completion_sink::unlink();
  if (!endpoint_) return;
  queue_->close(std::move(endpoint_), *this);
  --queue_->links;
}

void posting_endpoint::fail(std::error_code code, std::string reason) {
  if (failure_) return;
  failure_ = code;
  reason_ = std::move(reason);
  queue_->append({&end_, 0, 0, 0});
}

// Providers answer EAGAIN for some failures that last, and only errno tells those apart.
bool posting_endpoint::may_post() const noexcept {
  errno = 0;
  return !failure_;
}

bool posting_endpoint::accepted(ssize_t status, const char* call) {
  if (status == -FI_EAGAIN && errno == EACCES) status = -FI_EACCES;
  // A post can leave the provider with work that its fd does not announce.
  queue_->wake();
  if (status == 0) return true;
  if (status != -FI_EAGAIN) {
    fail(status == -FI_EACCES ? classify_refusal(status) : errc::peer_lost,
         fmt::format("{} failed with {}", call, describe_failure(status)));
  }
  return false;
}

// The *msg calls throughout: tcp 1.17 ignores an endpoint's default flags in some of the others.
bool posting_endpoint::post_receive(local_span frame, unsigned slot, bool more) {
  const iovec buffer{frame.data, frame.size};
  const fi_msg message{&buffer, &frame.local_key, 1, FI_ADDR_UNSPEC, &receives_[slot], 0};
  if (!may_post()) return false;
  const ssize_t status = fi_recvmsg(endpoint_.get(), &message, FI_COMPLETION | (more ? FI_MORE : 0));
  // tcp reports a lack of memory as EAGAIN. It reuses what a receive held, so this meets only new sessions.
  if (status == -FI_EAGAIN && errno == ENOMEM) fail(errc::out_of_resources, "the provider has no memory for a receive");
  return accepted(status, "fi_recvmsg");
}

bool posting_endpoint::post_send(local_span frame, unsigned slot) {
  const iovec buffer{frame.data, frame.size};
  const fi_msg message{&buffer, &frame.local_key, 1, FI_ADDR_UNSPEC, &sends_[slot], 0};
  return may_post() && accepted(fi_sendmsg(endpoint_.get(), &message, FI_COMPLETION), "fi_sendmsg");
}

bool posting_endpoint::inject(std::span<const std::byte> frame) {
  return may_post() && accepted(fi_inject(endpoint_.get(), frame.data(), frame.size(), FI_ADDR_UNSPEC), "fi_inject");
}

bool posting_endpoint::post_rma(const rma_post& post) {
  if (!may_post()) return false;
  rma_message message(post, FI_ADDR_UNSPEC, &transfers_[post.slot]);
  const std::uint64_t more = post.more ? FI_MORE : 0;
  if (!post.reading) {
    const std::uint64_t proof = post.slot == rma_post::silent ? 0 : FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return accepted(message.post_on(*endpoint_, proof | more), "fi_writemsg");
  }
  if (!accepted(message.post_on(*endpoint_, FI_COMPLETION | more), "fi_readmsg")) return false;
  reading_slots_ |= std::uint64_t{1} << post.slot;
  return true;
}

bool posting_endpoint::post_atomic(const atomic_post& post, local_span words) {
  if (!may_post()) return false;
  void* mr_desc = words.local_key;
  const fi_ioc operand{words.data, 1};
  const fi_ioc comparand{words.data + 8, 1};
  fi_ioc result{words.data + 16, 1};
  const fi_rma_ioc target{post.target.address, 1, post.target.key};
  const fi_msg_atomic message{&operand,
                              &mr_desc,
                              1,
                              FI_ADDR_UNSPEC,
                              &target,
                              1,
                              FI_UINT64,
                              post.compare ? FI_CSWAP : FI_SUM,
                              &transfers_[post.slot],
                              0};
  fid_ep* const on = endpoint_.get();
  if (!post.compare) {
    return accepted(fi_fetch_atomicmsg(on, &message, &result, &mr_desc, 1, FI_COMPLETION), "fi_fetch_atomicmsg");
  }
  return accepted(fi_compare_atomicmsg(on, &message, &comparand, &mr_desc, 1, &result, &mr_desc, 1, FI_COMPLETION),
                  "fi_compare_atomicmsg");
}

void posting_endpoint::on_completion(const completion& done) {
  const context& of = *done.of;
  if (done.error != 0) {
    flushed_ = flushed_ || done.error == FI_ECANCELED;
    // Before the connection is up, the event queue has the real reason.
    if (!connected_ || failure_) return;
    if (done.error == FI_ECANCELED || done.error == FI_ENOTCONN || done.error == FI_ECONNRESET || done.error == EPIPE)
      return fail(errc::peer_lost, connection_ended);
    if (done.error == FI_ETRUNC) return fail(errc::protocol_violation, "the peer sent a frame larger than agreed");
    // verbs gives EIO when its retries run out.
    const bool path_failed = done.error == FI_EIO || classify_errno(done.error) == errc::unreachable;
    return fail(path_failed ? errc::unreachable : errc::peer_lost,
                fmt::format("the provider reported {} ({})", libfabric().strerror(done.error),
                            fi_cq_strerror(queue_->handle(), done.provider_error, nullptr, nullptr, 0)));
  }
  switch (of.what) {
    case context::kind::receive: return events_->on_received(of.slot, done.size);
    case context::kind::send: return events_->on_sent(of.slot);
    case context::kind::transfer:
      if (of.slot == rma_post::silent) return;
      reading_slots_ &= ~(std::uint64_t{1} << of.slot);
      return events_->on_transferred(of.slot);
    case context::kind::end: return events_->on_broken(failure_, reason_);
  }
}

}  // namespace cofab::detail::fabric
