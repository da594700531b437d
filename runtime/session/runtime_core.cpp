#include "session/runtime_core.hpp"

#include "fabric/network.hpp"
#include "protocol/descriptor.hpp"
#include "session/session_core.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

void add_counts(session_stats& total, const session_stats& part) noexcept {
  for (const auto& row : statistics_of(part)) total.*row.field += part.*row.field;
}

}  // namespace

shared_resources::shared_resources(const settings& chosen, std::size_t members)
    : shared_resources(chosen, fabric::open_network(chosen, members)) {}

shared_resources::shared_resources(settings chosen, std::shared_ptr<network> nics)
    : config(std::move(chosen)),
      fabric(std::move(nics)),
      memory(std::make_shared<registry>(fabric->domains(), config)) {}

runtime_core::runtime_core(std::shared_ptr<loop> on, shared_resources shared, std::size_t index)
    : loop_(std::move(on)),
      shared_(std::move(shared)),
      key_(protocol::derive_key(config().secret)),
      subscriber_(std::make_shared<revocation_subscriber>(loop_, static_cast<revocation_subscriber::member&>(*this))),
      sessions_(config().max_sessions),
      received_(config().max_received_bytes),
      transport_(shared_.fabric->attach(*loop_, memory(), index)),
      exposed_(*memory()) {
  for (const auto& nic : shared_.fabric->domains()) {
    if (!nic->traits().survives_fork) loop_->bind_to_process();
  }
  memory()->join(subscriber_);
  loop_->add(*this);
}

runtime_core::~runtime_core() { subscriber_->target = nullptr; }

// A visit may end any of the sessions.
void runtime_core::each_open(auto visit) {
  const auto keep_alive = shared_from_this();
  assert(unvisited_.empty());
  for (unvisited_.splice(open_); !unvisited_.empty();) {
    session_core& next = unvisited_.front();
    open_.push_back(next);
    visit(next);
  }
}

// A visit returns whether the session is to stay in the list.
void runtime_core::each_reaching(auto visit) {
  const auto keep_alive = shared_from_this();
  const access_gate::pass touching(loop_->gate);  // Now, since `cut_off` would miss those that are taken aside.
  list<reaching_session> left;
  for (left.splice(reaching_); !left.empty();) {
    reaching_session& next = left.front();
    const handle session(next.session);
    reaching_.push_back(next);
    if (!visit(*next.session)) next.unlink();
  }
}

void runtime_core::shut_down() noexcept {
  const auto keep_alive = shared_from_this();
  closing_ = true;
  while (!openers_.empty()) openers_.pop_front().shut_down();
  while (!open_.empty()) open_.front().end(errc::closed, "the io_context was destroyed");
  transport_.reset();
}

void runtime_core::wind_down() noexcept {
  closing_ = true;
  exposed_.close();
  for (session_core& session : open_) session.rails().sever();
  const auto keep_alive = shared_from_this();
  while (!openers_.empty()) openers_.pop_front().shut_down();
  when_closed_ = nullptr;
  each_open([](session_core& session) { session.wind_down(); });
}

void runtime_core::close_all(std::function<void()> when_closed) {
  closing_ = true;
  while (!openers_.empty()) openers_.pop_front().shut_down();
  if (open_.empty()) return when_closed();
  when_closed_ = std::move(when_closed);
  each_open([](session_core& session) { session.close(); });
}

void runtime_core::abort_all() noexcept {
  each_open([](session_core& session) { session.abort(); });
}

transport& runtime_core::links() {
  loop_->require_own();
  if (!transport_) raise(errc::closed, "the io_context that this runtime ran on has been destroyed");
  if (closing_) raise(errc::closed, "this runtime's group has been stopped, or the program is ending");
  return *transport_;
}

std::shared_ptr<acceptor> runtime_core::acceptor_for_attachments(const socket_address& address,
                                                                 const std::optional<protocol::secret_key>& with_key) {
  std::weak_ptr<acceptor>& known = for_attachments_[address.text()];
  std::shared_ptr<acceptor> shared = known.lock();
  if (!shared) known = shared = std::make_shared<acceptor>(*this, std::vector{address}, with_key);
  return shared;
}

runtime_core::quota runtime_core::take_quota() {
  quota place{sessions_.take(1), received_.take(all_windows)};
  if (!place.session) raise(errc::limit_reached, "max_sessions is {}, and that many are open", sessions_.limit());
  if (!place.windows) {
    raise(errc::limit_reached, "a session reserves {} bytes of max_received_bytes, which is {} with {} in use",
          all_windows, received_.limit(), received_.used());
  }
  return place;
}

std::shared_ptr<region_state> runtime_core::register_region(std::span<std::byte> memory, access rights, bool writable,
                                                            std::shared_ptr<void> owner, const placement& where) {
  loop_->require_own();
  return region_state::create(shared_.memory, loop_, memory, rights, writable, std::move(owner), where);
}

void runtime_core::settle(const std::shared_ptr<revocation>& pending) {
  exposed_.forget(pending->region().descriptor()->region);
  if (pending->region().descriptor()->has_only_portions()) return;
  for (std::size_t seat = 0; pending->claimed_by().any() && seat < by_seat_.size(); ++seat) {
    if (!pending->claimed_by()[seat]) continue;
    for (const reaching_session& next : by_seat_[seat]) next.session->context().may_reach_memory();
  }
  each_reaching([&pending](session_core& session) { return session.settle(pending); });
}

// It may interrupt a session at any point where that takes a pass, so it leaves the closing to the next pump.
void runtime_core::cut_off(std::uint64_t region, const seat_set& seats) noexcept {
  exposed_.forget(region);
  for (const reaching_session& next : reaching_) {
    if (next.session->context().rail_traits().revocation_needs_fence) next.session->rails().sever();
  }
  for (std::size_t seat = 0; seats.any() && seat < by_seat_.size(); ++seat) {
    if (!seats[seat]) continue;
    for (const reaching_session& next : by_seat_[seat]) next.session->rails().sever();
  }
}

void runtime_core::expedite(const revocation& pending) {
  each_reaching([&pending](session_core& session) { return session.expedite(pending); });
}

// Anyone can cause these, so only one now and then is a warning.
void runtime_core::note_refusal(const socket_address& client, std::string_view reason) noexcept {
  const bool warns = loop_->now() >= next_refusal_warning_;
  if (warns) next_refusal_warning_ = loop_->now() + std::chrono::minutes(1);
  ++totals_.clients_refused;
  last_refusal_ = reason;
  log(warns ? log_level::warning : log_level::info, "refused {}: {}", client, reason);
}

void runtime_core::link_opened(session_core& session) noexcept {
  open_.push_back(session);
  const auto seat = static_cast<std::uint8_t>(links_opened_++ % by_seat_.size());
  session.take_seat(seat, by_seat_[seat]);
  ++subscriber_->links;
  ++loop_->open_sessions;
}

void runtime_core::link_closed(session_core& session, bool lost) noexcept {
  ended_.push_back(session);
  if (lost) ++totals_.sessions_lost;
  const bool last = open_.empty() && unvisited_.empty();
  if (last) exposed_.clear();  // Revocations pass a runtime by while it has no links.
  --subscriber_->links;
  --loop_->open_sessions;
  if (last && when_closed_) std::exchange(when_closed_, nullptr)();
}

void runtime_core::retire(const session_stats& stats) noexcept { add_counts(totals_, stats); }

runtime_stats runtime_core::stats() {
  runtime_stats now = totals_;
  for (session_core& session : open_) add_counts(now, session.context().stats);
  for (session_core& session : ended_) add_counts(now, session.context().stats);
  now.pinned_bytes = memory()->pinned_bytes();
  now.sessions = sessions_.used();
  now.domains = memory()->nics();
  now.registrations = memory()->region_registrations();
  now.internal_registrations = memory()->internal_registrations();
  now.receive_memory = received_.used();
  now.staging_bytes = staging().own->bytes() + staging().lent->bytes();
  now.sleeps = loop_->sleeps();
  return now;
}

}  // namespace cofab::detail
