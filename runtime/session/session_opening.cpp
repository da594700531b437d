// From a link to an open session: the hellos, and the move to a ring.
//
// The dialler speaks first, as iWARP requires. If the acceptor has passed a ring, the dialler says on the first link
// whether it moves, and the acceptor then closes that link and confirms on the ring.
#include "session/session_core.hpp"

#include "support/log.hpp"

namespace cofab::detail {

using protocol::role;

handle session_core::open(std::shared_ptr<runtime_core> runtime, runtime_core::quota share, link_ptr over, role side,
                          std::span<const std::byte> connection_data, session_opener& opener) {
  handle made(new session_core(std::move(runtime), std::move(share), std::move(over), side, opener));
  made.as<session_core>().link_->start(connection_data);
  return made;
}

session_core::session_core(std::shared_ptr<runtime_core> runtime, runtime_core::quota share, link_ptr over, role side,
                           session_opener& opener)
    : counted(runtime->owner()),
      runtime_(std::move(runtime)),
      quota_(std::move(share)),
      life_(side),
      pump_(*this),
      tick_(owner(), *this),
      revocation_overdue_(owner(), *this),
      context_(owner(), runtime_->config(), runtime_->memory(), runtime_->received_bytes(), pump_),
      transfers_(context_),
      access_client_(context_),
      access_server_(context_, runtime_->exposed()),
      access_(context_, transfers_, access_client_),
      settlements_(context_, transfers_, revocation_overdue_),
      peer_address_(over->peer()),
      opening_(std::make_unique<opening>(*this, side, opener)) {
  const settings& config = context_.config;
  context_.max_message_size = std::min(config.max_message_size, config.max_received_bytes - all_windows);
  context_.nic = over->nic();
  use(std::move(over));
  runtime_->link_opened(*this);
}

void session_core::use(link_ptr over) {
  link_ = std::move(over);
  link_->report_to(*this, context_.stats);
  context_.traits = &link_->traits();
  context_.frames.attach(link_.get());
  transfers_.attach(*link_);
}

void session_core::on_connected(std::span<const std::byte> data) {
  if (!life_.is(state::connecting)) return;
  guarded([&] {
    if (const std::error_code refusal = opening_->opener->vet(data)) return end(refusal, refusal.message());
    const std::uint8_t version = protocol::accepted_version(data);
    link_->use_version(version);
    life_.advance(state::greeting);
    if (version > 1) opening_->upgrade.invite();
    greet();
  });
}

void session_core::on_rejected(std::span<const std::byte> data) {
  if (opening_) opening_->rejection = data;
  end(errc::connection_refused, "the connection was refused");
}

void session_core::greet() {
  const settings& config = context_.config;
  opening_->ours.features |= protocol::feature::framed_access;
  const protocol::hello_tail::bytes tail = opening_->ours.encode();
  context_.frames.write(protocol::hello{.incarnation = context_.memory->incarnation(),
                                        .max_message_size = context_.max_message_size,
                                        .nic = context_.nic,
                                        .frame_size = protocol::medium_frame_size,
                                        .receives = link_->receives(),
                                        .window = main_window,
                                        .side_window = side_window,
                                        .timeout_ms = static_cast<std::uint32_t>(config.peer_timeout.count()),
                                        .payload = std::span(tail).first(config.newest_version > 1 ? tail.size() : 0)});
}

void session_core::on_hello(const protocol::hello& record) {
  protocol::check(record);
  context_.peer = record;
  context_.peer.payload = {};
  if (context_.config.newest_version > 1) context_.peer_features = protocol::hello_tail::decode(record.payload);
  context_.max_message_size = std::min<std::size_t>(context_.max_message_size, record.max_message_size);
  context_.frames.learn_frame_size(record.frame_size);
  link_->learn_peer(record.receives, record.frame_size);

  const protocol::hello_tail& theirs = context_.peer_features;
  if (opening_->side == role::acceptor) {
    opening_->other = opening_->upgrade.answer(theirs);
    greet();
    // Where only a ring will do, a dialler that has none hangs up.
    const bool needs_ring = context_.config.ring_only() || theirs.has(protocol::feature::ring_only);
    return opening_->other || needs_ring ? life_.advance(state::moving) : enter_open();
  }
  link_ptr ring = opening_->upgrade.collect(theirs);
  if (theirs.has(protocol::feature::ring)) context_.frames.write(protocol::move{ring ? 1U : 0U});
  if (!ring) return enter_open();
  context_.frames.flush();
  life_.advance(state::moving);
  link_->report_to(*opening_, context_.stats);
  opening_->other = std::move(link_);
  use(std::move(ring));
  link_->start({});
}

void session_core::on_move(const protocol::move& record) {
  if (!opening_->other || opening_->acceptor_moves || record.number > 1 ||
      (record.number == 0 && (opening_->side == role::dialler || context_.config.ring_only()))) {
    throw protocol::violation("it moved out of turn");
  }
  // The frame being parsed is the first link's, so the acceptor closes that afterwards.
  opening_->acceptor_moves = opening_->side == role::acceptor && record.number == 1;
  if (!opening_->acceptor_moves) enter_open();
}

void session_core::enter_open() {
  life_.advance(state::open);
  const auto timeout = context_.config.peer_timeout;
  context_.heartbeat = protocol::heartbeat_interval(timeout, std::chrono::milliseconds(context_.peer.timeout_ms));
  silence_ = context_.progress = protocol::watchdog(timeout, context_.heartbeat);
  schedule_tick();
  context_.wake();
}

void session_core::finish_opening() {
  if (opening_->acceptor_moves) {
    use(std::move(opening_->other));
    link_->start({});
    context_.frames.write(protocol::move{1});
    enter_open();
  }
  if (life_.opening()) return;
  opening_->other.reset();
  if (!context_.traits->has_rma) settlements_.release_all();  // Only the first link could have been touching them.
  runtime_->session_established();
  log(log_level::debug, "session with {} is open, on {}", peer_address_, context_.traits->name);
  session_opener& opener = *opening_->opener;
  owner().dispose(std::move(opening_));
  opener.on_opened();
}

}  // namespace cofab::detail
