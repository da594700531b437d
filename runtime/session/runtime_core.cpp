#include "session/runtime_core.hpp"

#include "fabric/network.hpp"
#include "protocol/descriptor.hpp"
#include "session/session_core.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

void add_counts(session_stats& total, const session_stats& part) noexcept {
  for (const auto field : {&session_stats::messages_sent, &session_stats::messages_received, &session_stats::bytes_sent,
                           &session_stats::bytes_received, &session_stats::bytes_written, &session_stats::bytes_read,
                           &session_stats::frames_sent, &session_stats::operations_in_flight,
                           &session_stats::refused_posts, &session_stats::credit_stalls, &session_stats::errors}) {
    total.*field += part.*field;
  }
}

}  // namespace

shared_resources::shared_resources(const settings& chosen, std::size_t members)
    : shared_resources(chosen, fabric::open_network(chosen, members)) {}

shared_resources::shared_resources(settings chosen, std::shared_ptr<network> nics)
    : config(std::move(chosen)),
      fabric(std::move(nics)),
      books(std::make_shared<registry>(fabric->domains(), config)) {}

runtime_core::runtime_core(std::shared_ptr<loop> on, shared_resources shared, std::size_t index)
    : loop_(std::move(on)),
      shared_(std::move(shared)),
      key_(protocol::derive_key(config().secret)),
      party_(std::make_shared<revocation_party>(loop_, static_cast<revocation_party::member&>(*this))),
      sessions_(config().max_sessions),
      received_(config().max_received_bytes),
      transport_(shared_.fabric->attach(*loop_, index)) {
  for (std::uint32_t nic = 0; nic < books().nics(); ++nic) pools_.emplace_back(books(), nic);
  books().join(party_);
  loop_->add(*this);
}

runtime_core::~runtime_core() { party_->target = nullptr; }

void runtime_core::shut_down() noexcept {
  const auto keep_alive = shared_from_this();
  while (!openers_.empty()) openers_.pop_front().shut_down();
  while (!open_.empty()) open_.front().end(errc::closed, "the io_context was destroyed");
  transport_.reset();
}

void runtime_core::close_all(std::function<void()> when_closed) {
  closing_ = true;
  while (!openers_.empty()) openers_.pop_front().shut_down();
  if (open_.empty()) return when_closed();
  when_closed_ = std::move(when_closed);
  for (session_core& session : open_) session.begin_closing();
}

transport& runtime_core::links() {
  if (closing_) raise(errc::closed, "this runtime's group has been stopped");
  if (!transport_) raise(errc::closed, "the io_context that this runtime ran on has been destroyed");
  return *transport_;
}

runtime_core::seat runtime_core::take_seat() {
  seat place{sessions_.take(1), received_.take(all_windows)};
  if (!place.session) raise(errc::limit_reached, "max_sessions is {}, and that many are open", sessions_.limit());
  if (!place.windows) {
    raise(errc::limit_reached, "a session reserves {} bytes of max_received_bytes, which is {} with {} in use",
          all_windows, received_.limit(), received_.used());
  }
  return place;
}

std::shared_ptr<region_state> runtime_core::register_region(std::span<std::byte> memory, access rights,
                                                            std::shared_ptr<void> owner) {
  return region_state::create(shared_.books, loop_, memory, rights, std::move(owner));
}

protocol::atomic_result runtime_core::apply(const protocol::atomic_request& request) {
  auto known = atomic_targets_.find(request.region);
  if (known == atomic_targets_.end()) {
    const auto published = books().find(request.region);
    if (!published) return {};
    known = atomic_targets_.emplace(request.region, *published).first;
  }
  const std::span<std::byte> memory = known->second;
  if (memory.size() < 8 || request.offset > memory.size() - 8) return {};
  std::byte* const place = memory.data() + request.offset;
  if (reinterpret_cast<std::uintptr_t>(place) % 8 != 0) return {};

  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(place));
  if (request.kind == static_cast<std::uint8_t>(atomic_kind::fetch_add)) return {word.fetch_add(request.operand), 1};
  std::uint64_t before = request.expected;
  word.compare_exchange_strong(before, request.operand);
  return {before, 1};
}

void runtime_core::settle(const std::shared_ptr<revocation>& pending) {
  atomic_targets_.erase(pending->region().descriptor()->region);
  for (session_core& session : open_) session.settle(pending);
}

void runtime_core::hurry(const revocation& pending) {
  for (session_core& session : open_) session.hurry(pending);
}

void runtime_core::link_opened(session_core& session) noexcept {
  open_.push_back(session);
  ++party_->links;
}

void runtime_core::link_closed(session_core& session, bool lost) noexcept {
  ended_.push_back(session);
  if (lost) ++totals_.sessions_lost;
  if (open_.empty()) atomic_targets_.clear();  // Revocations pass a runtime by while it has no links.
  --party_->links;
  if (open_.empty() && when_closed_) std::exchange(when_closed_, nullptr)();
}

void runtime_core::retire(const session_stats& stats) noexcept { add_counts(totals_, stats); }

runtime_stats runtime_core::stats() {
  runtime_stats now = totals_;
  for (session_core& session : open_) add_counts(now, session.stats());
  for (session_core& session : ended_) add_counts(now, session.stats());
  now.pinned_bytes = books().pinned_bytes();
  now.sessions = sessions_.used();
  now.domains = books().nics();
  now.registrations = books().region_registrations();
  now.internal_registrations = books().internal_registrations();
  now.receive_memory = received_.used();
  now.sleeps = loop_->sleeps();
  return now;
}

}  // namespace cofab::detail
