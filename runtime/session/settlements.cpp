#include "session/settlements.hpp"

#include "session/session_core.hpp"

namespace cofab::detail {

settlements::settlements(session_core& session) noexcept : session_(session), timer_(session.owner(), *this) {}

void settlements::add(std::shared_ptr<revocation> pending) {
  const domain_traits& traits = session_.traits();
  const std::uint64_t fence = traits.revocation_needs_fence ? session_.request_fence() : 0;
  const std::uint64_t mark = traits.registers_local_memory ? session_.rma().mark() : 0;
  if (fence == 0 && session_.rma().passed(mark)) return;
  waiting_.push_back({std::move(pending), fence, mark, session_.owner().now() + session_.config().peer_timeout});
  timer_.expire_at(waiting_.front().deadline);
}

void settlements::hurry(const revocation& pending) {
  const time_point deadline = session_.owner().now() + session_.config().cancel_grace;
  auto next =
      std::find_if(waiting_.rbegin(), waiting_.rend(), [&](const entry& e) { return e.pending.get() == &pending; });
  for (; next != waiting_.rend(); ++next) next->deadline = std::min(next->deadline, deadline);
  if (!waiting_.empty()) timer_.expire_at(waiting_.front().deadline);
}

void settlements::release(bool all) {
  const auto settled = [this](const entry& e) { return e.fence <= session_.fenced() && session_.rma().passed(e.mark); };
  while (!waiting_.empty() && (all || settled(waiting_.front()))) {
    std::shared_ptr<revocation> done = std::move(waiting_.front().pending);
    waiting_.pop_front();
    session_.owner().release_later(std::move(done));  // It may run the deleter of a user's owner.
  }
  if (waiting_.empty()) return timer_.stop();
  timer_.expire_at(waiting_.front().deadline);
}

void settlements::give_up() { session_.end(errc::peer_lost, "the peer did not confirm a revocation in time"); }

}  // namespace cofab::detail
