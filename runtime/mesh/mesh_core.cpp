#include "mesh/mesh_core.hpp"

#include <fmt/ranges.h>

#include <cofab/within.hpp>

#include "session/session_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {
namespace {

constexpr std::size_t most_named_missing = 8;

/// Whether it has messages on the application's lanes.
bool holds_unread(const session& peer) noexcept {
  if (!peer) return false;
  const auto& core = internals::core(peer).as<session_core>();
  for (unsigned lane = 0; lane < mesh_wire::lane; ++lane) {
    if (core.has_unread(lane)) return true;
  }
  return false;
}

}  // namespace

/// The handler of each of the mesh's own operations. One is destroyed uncalled only with the io_context, and the mesh
/// must then let go of the application's handlers too.
template <class... Results>
class mesh_core::callback {
 public:
  using cancellation_slot_type = asio::cancellation_slot;
  using body = std::function<void(std::error_code, Results...)>;

  callback(mesh_core& core, asio::cancellation_slot slot, body then)
      : core_(core.shared_from_this()), slot_(slot), then_(std::move(then)) {}
  callback(callback&&) noexcept = default;
  ~callback() {
    if (core_) core_->abort(errc::closed);
  }

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return slot_; }

  void operator()(std::error_code code, Results... results) {
    const std::shared_ptr<mesh_core> alive = std::move(core_);
    then_(code, std::move(results)...);
  }

 private:
  std::shared_ptr<mesh_core> core_;
  asio::cancellation_slot slot_;
  body then_;
};

mesh_core::mesh_core(const runtime& on, unsigned rank, std::vector<std::string> addresses, listener own)
    : counted(loop_of(on.get_executor().context())),
      runtime_(on),
      listener_(std::move(own)),
      addresses_(std::move(addresses)),
      hello_{.size = static_cast<std::uint32_t>(addresses_.size()),
             .from = rank,
             .incarnation = random_value<std::uint64_t>(),
             .list = mesh_wire::digest_of(addresses_)},
      greeting_limit_(on.settings().connect_timeout.value()),
      members_(hello_.size),
      down_(hello_.size - 1),
      rounds_(owner(), *this, rank, hello_.size, hello_.incarnation),
      events_(owner(), hello_.size) {}

handle mesh_core::open(const runtime& on, unsigned rank, std::vector<std::string> addresses, listener own,
                       std::string secret) {
  const std::shared_ptr<mesh_core> core(new mesh_core(on, rank, std::move(addresses), std::move(own)));
  core->secret_ = std::move(secret);
  core->self_ = core;
  handle made(core.get());
  core->accept();
  for (unsigned other = 0; other < core->members_.size(); ++other) core->dial(other);
  return made;
}

// A goodbye passes the messages that wait for room in another lane, so reading may bring more until the session ends.
bool mesh_core::has_last_words(const member& other) {
  const session& last = other.previous;
  return last && (holds_unread(last) ||
                  (last.close_reason().empty() && last.stats().messages_received != other.read_when_lost));
}

session mesh_core::peer(unsigned rank) const {
  const member& other = members_[rank];
  if (closed_) return {};
  if (other.current) return other.current->peer;
  return has_last_words(other) ? other.previous : session();
}

runtime_core& mesh_core::home() const noexcept { return *internals::core(runtime_); }

std::string mesh_core::name_of(unsigned rank) const { return fmt::format("rank {} at {}", rank, addresses_[rank]); }

std::string mesh_core::missing() const {
  if (closed_) return "the mesh is closed";
  std::vector<std::string> named;
  for (unsigned other = 0; other < members_.size() && named.size() < most_named_missing; ++other) {
    if (other == rank() || members_[other].current) continue;
    named.push_back(fmt::format("{}: {}", name_of(other), members_[other].trouble));
  }
  if (down_ > named.size()) named.push_back(fmt::format("and {} more", down_ - named.size()));
  return fmt::format("{}", fmt::join(named, "\n"));
}

// A quick member may come, send its results and leave before a slow one has come.
bool mesh_core::ready() const {
  const auto gone_in_silence = [](const member& other) { return other.left && !has_last_words(other); };
  return down_ == 0 || (starting_ && down_ == left_ && std::ranges::none_of(members_, gone_in_silence));
}

void mesh_core::wake_ready_waiters() {
  while (!ready_waiters_.empty() && ready()) {
    complete_unclaimed(owner(), ready_waiters_.front(), [](operation& op) noexcept {
      static_cast<mesh_operation&>(op).mesh.as<mesh_core>().starting_ = false;
    });
  }
}

void mesh_core::submit(mesh_ready_operation& op) {
  ready_waiters_.push_back(op);
  wake_ready_waiters();
}

void mesh_core::submit(mesh_peer_operation& op) {
  member& wanted = members_[op.rank];
  const session found = peer(op.rank);
  if (found && !wanted.current) {
    // A reader of each lane may ask. A caller that keeps asking and reads nothing is waiting for the member to return.
    const std::uint64_t read = found.stats().messages_received;
    if (std::exchange(wanted.read_when_given, read) != read) wanted.given_in_vain = 0;
    if (wanted.given_in_vain == mesh_wire::lane) return wanted.waiters.push_back(op);
    ++wanted.given_in_vain;
  }
  if (!found) return wanted.waiters.push_back(op);
  op.made = internals::core(found);
  complete(owner(), op, {});
}

void mesh_core::warn_of_unread(unsigned rank, const session& dropped) const {
  if (!holds_unread(dropped)) return;
  log(log_level::warning,
      "mesh: rank {} at {} has a new session, and its last one has unread messages, which only a handle to that one "
      "can "
      "still read",
      rank, addresses_[rank]);
}

// Finding sessions

void mesh_core::accept() {
  listener_.async_accept(callback<session>(*this, {}, [this](std::error_code code, session client) {
    if (closed_) return;
    if (code) return let_go();  // The application closed the listener.
    meet(std::move(client), std::nullopt);
    accept();
  }));
}

bool mesh_core::wants_dial(unsigned rank) const noexcept {
  const member& other = members_[rank];
  return !closed_ && rank != hello_.from && (other.current ? other.doubted : !other.left);
}

void mesh_core::dial(unsigned rank) {
  member& other = members_[rank];
  other.dialling = wants_dial(rank);
  if (!other.dialling) return;
  other.doubted = false;
  const auto then = [this, rank](std::error_code code, session server) {
    if (closed_) return;
    if (!code) return meet(std::move(server), rank);
    note_trouble(rank, code.message(), code == errc::not_admitted || code == errc::incompatible_peer);
    members_[rank].dialling = false;
    dial_later(rank);
  };
  callback<session> handler(*this, other.stop_dialling.slot(), then);
  initiate<yielding_session<connect_operation>, callback<session>>(owner(), handler, internals::core(runtime_),
                                                                   addresses_[rank], static_cast<std::string*>(nullptr),
                                                                   std::string_view(secret_));
}

void mesh_core::dial_later(unsigned rank) {
  member& other = members_[rank];
  if (other.dialling || !wants_dial(rank)) return;
  other.dialling = true;
  runtime_.async_sleep(other.pauses.next(),
                       callback<>(*this, other.stop_dialling.slot(), [this, rank](std::error_code) { dial(rank); }));
}

void mesh_core::note_trouble(unsigned rank, std::string why, bool needs_a_person) {
  member& other = members_[rank];
  if (why == other.trouble || other.left) return;
  log(needs_a_person ? log_level::warning : log_level::debug, "mesh: no session to rank {} at {}: {}", rank,
      addresses_[rank], why);
  other.trouble = std::move(why);
}

// Greeting

void mesh_core::meet(session peer, std::optional<unsigned> dialled) {
  const contact_ptr with = greetings_.emplace_back(std::make_shared<contact>());
  with->peer = std::move(peer);
  with->dialled = dialled;
  with->deadline = runtime_.now() + greeting_limit_;
  if (dialled) say_hello(*with, *dialled);
  await_greeting(with);
}

void mesh_core::say_hello(const contact& with, unsigned to) {
  mesh_wire::hello ours = hello_;
  ours.to = to;
  send(with.peer, ours);
}

void mesh_core::await_greeting(const contact_ptr& with) {
  const auto then = [this, with](std::error_code code, const message& received) {
    if (closed_) return;
    if (code == errc::timed_out) {
      with->peer.abort();
      return refuse(with, "it did not greet within connect_timeout: check that it is a member of this mesh");
    }
    if (code) return end_greeting(with);
    try {
      const mesh_wire::any said = mesh_wire::decode(received.bytes());
      const auto* const hello = std::get_if<mesh_wire::hello>(&said);
      if (hello && !with->greeting) return on_hello(with, *hello);
      if (with->greeting && std::holds_alternative<mesh_wire::keep>(said)) return adopt(with);
      throw protocol::violation("it spoke out of turn");
    } catch (const protocol::violation& cause) {
      with->peer.abort();
      refuse(with, fmt::format("its greeting is not a mesh's: {}", cause.what()));
    }
  };
  with->peer.lane(mesh_wire::lane).async_receive(within(with->deadline, callback<message>(*this, {}, then)));
}

void mesh_core::on_hello(const contact_ptr& with, const mesh_wire::hello& theirs) {
  std::string objection = mesh_wire::objection(hello_, theirs);
  if (objection.empty() && with->dialled.value_or(theirs.from) != theirs.from) {
    objection = fmt::format("rank {} answers there: check the ranks", theirs.from);
  }
  if (!objection.empty()) {
    if (!with->dialled) say_hello(*with, theirs.from);  // So that it can tell its user what differs.
    return refuse(with, objection);
  }

  member& other = members_[theirs.from];
  // The greeting on a spare session can be read after its sender has gone.
  if (other.left && other.incarnation == theirs.incarnation) return end_greeting(with);
  if (other.current && other.incarnation != theirs.incarnation) {
    // Only the process at the listed address may take a rank from a live session. Otherwise two that were given the
    // same rank would take it from each other for ever.
    if (!with->dialled) {
      other.doubted = true;
      dial_later(theirs.from);
      return end_greeting(with);
    }
    expel(theirs.from, errc::peer_lost, "it restarted");
  }

  with->greeting = theirs;
  if (!with->dialled) say_hello(*with, theirs.from);
  if (theirs.from < rank()) return await_greeting(with);
  if (other.current) return end_greeting(with);
  send(with->peer, mesh_wire::keep{});
  adopt(with);
}

void mesh_core::refuse(const contact_ptr& with, const std::string& why) {
  if (with->dialled) {
    note_trouble(*with->dialled, why, true);
  } else {
    log(log_level::info, "mesh: refused {}: {}", with->peer.peer_address(), why);
  }
  end_greeting(with);
}

void mesh_core::end_greeting(const contact_ptr& with) {
  greetings_.remove(with);
  if (!with->dialled) return;
  members_[*with->dialled].dialling = false;
  dial_later(*with->dialled);
}

// Members

void mesh_core::adopt(const contact_ptr& with) {
  const unsigned rank = with->greeting->from;
  const std::uint64_t incarnation = with->greeting->incarnation;
  member& other = members_[rank];
  if (other.current) expel(rank, errc::peer_lost, "it gave up the session for another");

  const bool restarted = other.incarnation.value_or(incarnation) != incarnation;
  other.current = with;
  // Without a restart, the new session may be a spare that is already dead, so what is unread is kept for that case.
  warn_of_unread(rank, other.previous);
  if (restarted || !holds_unread(other.previous)) other.previous = {};
  other.incarnation = incarnation;
  other.up_since = runtime_.now();
  if (std::exchange(other.left, false)) --left_;
  --down_;
  end_greeting(with);
  log(log_level::info, "mesh: rank {} is up{}", rank, restarted ? ", restarted" : "");

  events_.push({.rank = rank, .up = true, .restarted = restarted, .incarnation = incarnation, .reason = {}});
  while (!other.waiters.empty()) submit(other.waiters.front());
  wake_ready_waiters();
  rounds_.on_up(rank, incarnation);
  await_message(with);
}

void mesh_core::await_message(const contact_ptr& with) {
  const auto then = [this, with](std::error_code code, const message& received) {
    const unsigned rank = with->greeting->from;
    if (closed_ || members_[rank].current != with) return;
    if (code && !with->peer.is_open()) return lose(rank, code, with->peer.close_reason());
    if (code) return expel(rank, code, code.message());
    try {
      on_message(rank, mesh_wire::decode(received.bytes()));
    } catch (const protocol::violation& cause) {
      expel(rank, errc::protocol_violation, fmt::format("it broke the mesh's protocol: {}", cause.what()));
    }
    if (members_[rank].current == with) await_message(with);
  };
  with->peer.lane(mesh_wire::lane).async_receive(callback<message>(*this, with->stop.slot(), then));
}

void mesh_core::on_message(unsigned rank, mesh_wire::any message) {
  if (auto* const given = std::get_if<mesh_wire::contribution>(&message)) {
    rounds_.on_message(rank, std::move(*given));
  } else if (const auto* const notice = std::get_if<mesh_wire::new_epoch>(&message)) {
    rounds_.on_message(rank, *notice);
  } else if (const auto* const offered = std::get_if<mesh_wire::place>(&message)) {
    rounds_.on_message(rank, *offered);
  } else if (const auto* const report = std::get_if<mesh_wire::landed>(&message)) {
    rounds_.on_message(rank, *report);
  } else if (const auto* const parting = std::get_if<mesh_wire::goodbye>(&message)) {
    members_[rank].left = true;
    ++left_;
    lose(rank, end_of_session(), "it left the mesh", parting->settled);
  } else {
    throw protocol::violation("it greeted twice");
  }
}

// The session is not aborted here, which would drop what the application has yet to read from it.
void mesh_core::lose(unsigned rank, std::error_code reason, std::string why, bool settled) {
  member& other = members_[rank];
  const session lost = std::exchange(other.current, nullptr)->peer;
  if (holds_unread(lost) || !holds_unread(other.previous)) other.previous = lost;
  other.read_when_lost = other.previous.stats().messages_received;
  other.given_in_vain = 0;
  ++down_;
  log(log_level::info, "mesh: rank {} is down: {}", rank, why);
  other.trouble = std::move(why);
  // A session that ends as soon as it is made is one more failed attempt.
  if (runtime_.now() - other.up_since >= back_off::longest) other.pauses = {};
  events_.push({.rank = rank, .incarnation = *other.incarnation, .reason = reason});
  rounds_.on_down(rank, settled, other.trouble);
  dial_later(rank);
}

void mesh_core::expel(unsigned rank, std::error_code reason, std::string why) {
  members_[rank].current->peer.abort();
  lose(rank, reason, std::move(why));
}

// Sending

void mesh_core::send(const session& to, const std::shared_ptr<const mesh_wire::bytes>& message) {
  if (!to.is_open()) return;
  const session lane = to.lane(mesh_wire::lane);
  lane.async_send(*message, callback<>(*this, {}, [lane, message](std::error_code code) {
    if (!code || !lane.is_open()) return;
    // The peer would wait for this message for ever.
    log(log_level::warning, "mesh: cannot send to {}: {}", lane.peer_address(), code.message());
    lane.abort();
  }));
}

void mesh_core::send(const session& to, const mesh_wire::any& message) {
  send(to, std::make_shared<const mesh_wire::bytes>(mesh_wire::encode(message)));
}

void mesh_core::tell(unsigned rank, const mesh_wire::any& message) { send(lane_to(rank), message); }

void mesh_core::tell_all(const mesh_wire::any& message) {
  const auto encoded = std::make_shared<const mesh_wire::bytes>(mesh_wire::encode(message));
  for (const member& other : members_) {
    if (other.current) send(other.current->peer, encoded);
  }
}

session mesh_core::lane_to(unsigned rank) const {
  const contact_ptr& with = members_[rank].current;
  return with ? with->peer.lane(mesh_wire::lane) : session();
}

// The end

void mesh_core::on_last_handle() noexcept {
  const std::shared_ptr<mesh_core> alive = std::move(self_);
  let_go();
}

void mesh_core::let_go() noexcept {
  leave();
  for (member& other : members_) {
    other.current.reset();
    other.previous = {};
  }
}

void mesh_core::leave() noexcept {
  if (closed_) return;
  tell_all(mesh_wire::goodbye{.settled = !rounds_.in_round()});
  stop();
}

void mesh_core::stop() noexcept {
  if (std::exchange(closed_, true)) return;
  listener_.close();
  for (const contact_ptr& with : std::exchange(greetings_, {})) with->peer.abort();
  for (member& other : members_) {
    other.stop_dialling.emit(asio::cancellation_type::terminal);
    if (other.current) other.current->stop.emit(asio::cancellation_type::terminal);
    while (!other.waiters.empty()) complete(owner(), other.waiters.front(), errc::closed);
  }
  while (!ready_waiters_.empty()) complete(owner(), ready_waiters_.front(), errc::closed);
  rounds_.end_all(errc::closed);
  events_.end_all(errc::closed);
}

void mesh_core::submit(mesh_close_operation& op) {
  leave();
  if (sessions_closing_ == 0) close_sessions();
  if (sessions_closing_ == 0) return complete(owner(), op, close_result_);
  closers_.push_back(op);
}

void mesh_core::close_sessions() {
  for (const member& other : members_) {
    const bool up = other.current != nullptr;
    const session& last = up ? other.current->peer : other.previous;
    if (!last) continue;
    ++sessions_closing_;
    last.async_close(callback<>(*this, {}, [this, up](std::error_code code) {
      if (up && !close_result_) close_result_ = code;
      if (--sessions_closing_ != 0) return;
      while (!closers_.empty()) complete(owner(), closers_.front(), close_result_);
    }));
  }
}

void mesh_core::abort(std::error_code outcome) noexcept {
  stop();
  for (const member& other : members_) {
    if (other.current) other.current->peer.abort();
    other.previous.abort();
  }
  while (!closers_.empty()) complete(owner(), closers_.front(), outcome);
}

}  // namespace cofab::detail
