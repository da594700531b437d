// From a link to an open session: the hellos, and the move to a ring.
//
// The dialler speaks first, as iWARP requires. If the acceptor has passed a ring, the dialler says on the first link
// whether it moves, and the acceptor then closes that link and confirms on the ring. If the acceptor has listed
// addresses, the dialler says in the same way whether there are several paths, and so whether frames are numbered.
#include "session/session_core.hpp"

#include "support/log.hpp"
#include "support/marks.hpp"

namespace cofab::detail {

using protocol::role;
namespace destination = protocol::destination;
namespace feature = protocol::feature;

handle session_core::open(std::shared_ptr<runtime_core> runtime, runtime_core::quota share, link_ptr<frame_link> over,
                          role side, std::span<const std::byte> connection_data, session_opener& opener) {
  handle made(new session_core(std::move(runtime), std::move(share), std::move(over), side, opener));
  made.as<session_core>().link_->start(connection_data);
  return made;
}

session_core::session_core(std::shared_ptr<runtime_core> runtime, runtime_core::quota share, link_ptr<frame_link> over,
                           role side, session_opener& opener)
    : counted(runtime->owner()),
      runtime_(std::move(runtime)),
      quota_(std::move(share)),
      life_(side),
      pump_(*this),
      tick_(owner(), *this),
      context_(owner(), runtime_->config(), runtime_->memory(), runtime_->staging(), runtime_->received_bytes(),
               runtime_->reaching(), pump_),
      transfers_(context_, side),
      access_client_(context_, transfers_),
      access_server_(context_, runtime_->exposed()),
      access_(context_, transfers_, access_client_),
      peer_address_(over->peer()),
      opening_(std::make_unique<opening>(*this, side, opener)) {
  const settings& config = context_.config;
  context_.max_message_size_ = std::min(config.max_message_size, config.max_received_bytes - all_windows);
  context_.terms_.nic = over->nic();
  context_.terms_.rail_nic = over->rail_nic().value_or(context_.terms_.nic);
  context_.reach_.session = seated_.session = this;
  use(std::move(over));
  runtime_->link_opened(*this);
}

void session_core::use(link_ptr<frame_link> over) {
  link_ = std::move(over);
  link_->report_to(*this, context_.stats);
  context_.terms_.traits = &link_->traits();
  context_.frames.attach(link_.get());
}

void session_core::on_connected(std::span<const std::byte> data) {
  if (!life_.is(state::connecting)) return;
  guarded([&] {
    if (const std::error_code refusal = opening_->opener->vet(data)) return end(refusal, refusal.message());
    life_.advance(state::greeting);
    opening_->upgrade.invite();
    greet();
  });
}

void session_core::on_rejected(std::span<const std::byte> data) {
  if (opening_) opening_->rejection = data;
  end(errc::connection_refused, "the connection was refused");
}

void session_core::greet() {
  const settings& config = context_.config;
  protocol::hello_tail& ours = opening_->ours;
  ours.max_rails = static_cast<std::uint8_t>(link_->rail_nic() ? config.max_rails : 0);
  const std::vector<std::byte> tail = ours.encode();
  context_.frames.write(protocol::hello{.incarnation = context_.memory->incarnation(),
                                        .max_message_size = context_.max_message_size_,
                                        .nic = context_.terms_.nic,
                                        .frame_size = protocol::medium_frame_size,
                                        .receives = link_->receives(),
                                        .window = main_window,
                                        .side_window = side_window,
                                        .timeout_ms = static_cast<std::uint32_t>(config.peer_timeout.count()),
                                        .payload = tail});
}

void session_core::on_hello(const protocol::hello& record) {
  protocol::check(record);
  context_.terms_.peer = record;
  context_.terms_.peer.payload = {};
  context_.max_message_size_ = std::min<std::size_t>(context_.max_message_size_, record.max_message_size);
  context_.frames.learn_frame_size(record.frame_size);
  link_->learn_peer(record.receives, record.frame_size);

  const auto theirs = protocol::hello_tail::decode(record.payload);
  if (link_->rail_nic()) rails().allow(std::min<std::size_t>(theirs.max_rails, context_.config.max_rails));
  if (!rails().allowed()) context_.terms_.rail_nic = context_.terms_.nic;
  if (opening_->side == role::dialler) return answer_hello(theirs);

  opening_->other = opening_->upgrade.answer(theirs);
  if (rails().allowed()) offer_rails();
  greet();
  // Where only a ring will do, a dialler that has none hangs up.
  const bool needs_ring = context_.config.ring_only() || theirs.has(feature::ring_only);
  opening_->other || needs_ring || !opening_->ours.hosts.empty() ? life_.advance(state::moving) : enter_open();
}

void session_core::offer_rails() {
  attach_point_ = std::make_unique<attach_point>(*runtime_, context_, static_cast<session_directory::target&>(*this),
                                                 opening_->opener->key());
  protocol::hello_tail& ours = opening_->ours;
  ours.token = attach_point_->token;
  const acceptor* const through = opening_->opener->enrol(*attach_point_);
  if (!through) return;
  ours.port = through->address().port();
  for (const nic_address& host : one_for_each_interface(through->hosts(), link_->local())) {
    if (context_.could_use(host.nic)) ours.hosts.push_back(host.address.host_bytes());
  }
}

void session_core::answer_hello(const protocol::hello_tail& theirs) {
  link_ptr<frame_link> ring = opening_->upgrade.collect(theirs);
  if (!ring && rails().allowed())
    rails().paths.learn(runtime_->links(), *link_, opening_->opener->dialled(), theirs, opening_->opener->key());
  const bool several_paths = rails().paths.usable() > 1;
  if (theirs.has(feature::ring) || !theirs.hosts.empty()) {
    context_.frames.write(protocol::move{ring            ? destination::ring
                                         : several_paths ? destination::numbered_frames
                                                         : destination::stay});
    context_.frames.flush();
  }
  if (several_paths) number_frames();
  if (!ring) return enter_open();
  life_.advance(state::moving);
  link_->report_to(*opening_, context_.stats);
  opening_->other = std::move(link_);
  use(std::move(ring));
  link_->start({});
}

void session_core::on_move(const protocol::move& record) {
  const bool accepting = opening_->side == role::acceptor;
  const bool may_stay = accepting && !context_.config.ring_only();
  const bool allowed = record.number == destination::ring              ? opening_->other != nullptr
                       : record.number == destination::numbered_frames ? may_stay && !opening_->ours.hosts.empty()
                                                                       : may_stay && record.number == destination::stay;
  if (!allowed || opening_->acceptor_moves != destination::stay) throw protocol::violation("it moved out of turn");
  if (accepting) opening_->acceptor_moves = record.number;
  if (opening_->acceptor_moves == destination::stay) enter_open();
}

void session_core::number_frames() {
  if (context_.frames.backlog() != 0) throw protocol::violation("it takes no frames");
  auto made = make_link<resumable_link>(owner(), std::move(link_), context_.frames);
  resumable_link& numbered = *made;
  link_ = std::move(made);
  link_->report_to(*this, context_.stats);
  context_.frames.attach(&numbered);
  context_.terms_.several_paths = true;
  failover_ = std::make_unique<failover>(context_, rails(), numbered, opening_->side);
  rails().paths.watch_carriers(runtime_->links());
}

bool session_core::awaits_move() const noexcept {
  return life_.is(state::moving) && !opening_->ours.hosts.empty() && !context_.config.ring_only() &&
         opening_->acceptor_moves != destination::ring;
}

// The first path failed with the dialler's move still on it. We take the move to be for numbered frames, since no other
// dialler can come back. The first link is closed now, or the move could yet arrive there and be counted as a frame.
void session_core::move_without_word(std::error_code code, std::string_view reason) {
  mark<"the first path fails under the handshake's last word">();
  opening_->acceptor_moves = destination::stay;
  number_frames();
  enter_open();
  failover_->link.give_up_current(code, reason);
}

void session_core::attach(std::unique_ptr<connection_request> request) noexcept {
  using protocol::server_handshake;
  const auto asked = attach_point_->handshake.admit(request->data());
  if (!asked) return request->reject(server_handshake::refuse(protocol::refusal::secret).reply);
  const bool for_frames = asked->purpose == protocol::attachment::use::frames;
  try {
    if (for_frames && awaits_move()) move_without_word(errc::unreachable, "its path failed in the handshake");
    if (for_frames ? !failover_ : !rails().has_room()) raise(errc::limit_reached, "the session has no room for it");
    const protocol::handshake_bytes reply = attach_point_->handshake.reply(*asked);
    const auto briefed = [&peer = context_.terms_.peer](auto made) {
      made->learn_peer(peer.receives, peer.frame_size);
      return made;
    };
    transport& links = runtime_->links();
    for_frames ? failover_->link.await(briefed(links.accept(request)), asked->epoch, reply)
               : rails().adopt(briefed(links.accept_rail(request, frames_for(asked->purpose))), *asked, reply);
  } catch (const std::exception& failure) {
    log(log_level::debug, "refused a link from {}: {}", peer_address_, failure.what());
    if (request) request->reject(server_handshake::refuse(protocol::refusal::busy).reply);
  }
}

void session_core::leave_directory() noexcept {
  if (attach_point_) attach_point_->close();
  owner().dispose(std::move(attach_point_));
}

void session_core::enter_open() {
  life_.advance(state::open);
  const auto timeout = context_.config.peer_timeout;
  context_.terms_.heartbeat =
      protocol::heartbeat_interval(timeout, std::chrono::milliseconds(context_.terms_.peer.timeout_ms));
  silence_ = context_.progress_ = protocol::watchdog(timeout, context_.terms_.heartbeat);
  if (!failover_ && !link_->rail_nic()) {
    rails().end();
    leave_directory();
  }
  schedule_tick();
  context_.wake();
}

// Where RMA is one-sided, a program may stop its loop as soon as it has the session.
bool session_core::awaits_rail() noexcept {
  return opening_ && life_.is(state::open) && rails().allowed() && !context_.terms_.traits->target_moves_data &&
         !rails().any_open() && rails().waited() == rail_set::wait::brief;
}

void session_core::finish_opening() {
  const std::uint64_t moves_to = std::exchange(opening_->acceptor_moves, destination::stay);
  if (moves_to == destination::ring) {
    use(std::move(opening_->other));
    link_->start({});
    context_.frames.write(protocol::move{destination::ring});
  }
  if (moves_to == destination::numbered_frames) number_frames();
  if (moves_to != destination::stay) enter_open();
  if (life_.opening()) return;
  opening_->other.reset();
  if (awaits_rail() || (failover_ && !failover_->link.connected())) return;
  runtime_->session_established();
  log(log_level::debug, "session with {} is open, on {}", peer_address_, context_.terms_.traits->name);
  session_opener& opener = *opening_->opener;
  owner().dispose(std::move(opening_));
  opener.on_opened();
}

}  // namespace cofab::detail
