#include "rpc/router.hpp"

#include "rpc/client_core.hpp"
#include "rpc/connection.hpp"
#include "support/log.hpp"

namespace cofab::rpc::detail {
namespace {

// Nothing announces that max_received_bytes has room again.
constexpr std::chrono::milliseconds memory_retry{2};

bool is_for_server(wire::kind what) noexcept {
  using enum wire::kind;
  return what == call || what == cancel || what == ask || what == more;
}

}  // namespace

router::router(const runtime& on, const session& peer)
    : counted(internals::core(peer).as<counted>().owner()), runtime_(on), main_(peer.lane(wire::main_lane)) {
  rpc_router_of(core()) = this;
}

router::~router() {
  rpc_router_of(core()) = nullptr;
  if (reads_call_lane_) gate_large_calls(core(), nullptr);
}

handle router::of(const runtime& on, const session& peer) {
  (void)peer.get_executor();  // Throws for a null one, and once the io_context is gone.
  counted* const existing = rpc_router_of(internals::core(peer));
  return handle(existing ? existing : new router(on, peer));
}

void router::add_client(client_core& client) {
  if (had_client_)
    raise(errc::invalid_argument, "this session has had an rpc::client: copy that handle, or connect again");
  had_client_ = true;
  client_ = &client;
  if (refused_) client.refuse_from(0);
  if (ended_) return client.fail(errc::closed, "the session has ended: " + main_.close_reason());
  listen();
}

connection& router::add_server() {
  if (had_server_) raise(errc::invalid_argument, "this session has had an rpc::server, and cannot have another");
  if (!connection_) connection_ = std::make_unique<connection>(*this);
  had_server_ = true;
  if (ended_) connection_->close(false);
  listen();
  return *connection_;
}

void router::remove_client() noexcept {
  client_ = nullptr;
  if (ended_ || (connection_ && connection_->is_served())) return;
  try {
    close(false, [] {});
  } catch (const std::bad_alloc&) {
    main_.abort();
  }
}

void router::send(unsigned lane, output message) {
  const std::span<const std::byte> bytes = bytes_of(message);
  if (!try_send(lane, bytes) && main_.is_open())
    send(lane, bytes, {}, [](parcel& /*sent*/) {}).kept = std::move(message);
}

void router::listen() {
  watch(wire::main_lane);
  watch(wire::side_lane);
  if (reads_call_lane_) watch(wire::call_lane);
}

void router::look_at_large_calls() {
  reads_call_lane_ = true;
  gate_large_calls(core(), connection_.get());
}

void router::start_watching(unsigned lane) {
  const auto readable = [this](wait_readable_operation& op) {
    watching_[op.lane] = false;
    on_readable(op.lane, op.result);
  };
  start<wait_readable_operation>(readable, core(), lane);
  watching_[lane] = true;
}

void router::on_readable(unsigned lane, std::error_code result) {
  if (ended_) return;
  const handle keep_alive(client_);
  try {
    take_messages();
  } catch (const wire::violation& cause) {
    return give_up(errc::protocol_violation, fmt::format("the peer broke the RPC protocol: {}", cause.what()));
  }
  if (result && !survives(lane, result)) return;
  if (lane == wire::call_lane) watch(lane);  // So that an early grant for the next call goes ahead of the reply.
  if (connection_) connection_->run_calls();
  listen();
}

[[gnu::noinline]] bool router::survives(unsigned lane, std::error_code failure) {
  const std::size_t refused = failure == errc::limit_reached ? next_message_size(core(), lane) : 0;
  if (failure == errc::limit_reached && refused == 0) return true;
  if (refused != 0 && refused <= receive_room(core())) {
    after(memory_retry, [this, lane] {
      watching_[lane] = false;
      listen();
    });
    return watching_[lane] = true;
  }
  if (main_.is_open() || refused != 0) {
    give_up(failure, "a message could not be received: " + failure.message());
  } else {
    end(failure, "the session has ended: " + main_.close_reason());
  }
  return false;
}

// A stream's items stay in order although large ones take the side lane. Its next message leaves only when the last has
// landed; and a large one is fetched only when all that came before it has been taken, and taken before what came
// after.
void router::take_messages() {
  while (has_whole_message(core(), wire::side_lane) && take_message(wire::side_lane)) {
  }
  while (take_message(wire::main_lane)) {
  }
  while (next_message_size(core(), wire::side_lane) != 0 && take_message(wire::side_lane)) {
  }
  while (reads_call_lane_ && take_message(wire::call_lane)) {
  }
}

[[gnu::always_inline]] inline bool router::take_message(unsigned lane) {
  message_ptr next = cofab::detail::take_message(core(), lane);
  if (!next) return false;
  route(lane, hand_over(std::move(next)));
  return true;
}

void router::route(unsigned lane, message&& received) {
  const wire::header fields = wire::parse_header(received.bytes());
  const unsigned lane_if_large = is_for_server(fields.what) ? wire::call_lane : wire::side_lane;
  if (lane != (received.size() > wire::largest_small ? lane_if_large : wire::main_lane))
    protocol::refuse("it sent a message on the wrong lane");
  if (is_for_server(fields.what)) {
    if (!connection_) connection_ = std::make_unique<connection>(*this);
    connection_->on_message(fields, std::move(received));
  } else if (fields.what == wire::kind::reply && static_cast<wire::status>(fields.word) == wire::status::rest_refused) {
    refused_ = true;
    if (client_) client_->refuse_from(fields.id);
  } else if (client_) {
    client_->on_message(fields, std::move(received));
  } else if (!had_client_) {
    protocol::refuse("it answered a call that was never made");
  } else if (fields.what == wire::kind::reply || fields.what == wire::kind::released) {
    forget_loan(core(), fields.id);
  }
}

void router::give_up(std::error_code code, const std::string& text) {
  log(log_level::info, "aborting the session with {}: {}", main_.peer_address(), text);
  main_.abort();
  end(code, text);
}

void router::end(std::error_code code, const std::string& text) {
  if (std::exchange(ended_, true)) return;
  const handle keep_alive(client_);
  if (client_) client_->fail(code, text);
  if (connection_) connection_->close(false);
}

void router::abandon() noexcept {
  ended_ = true;
  const handle keep_alive(client_);
  if (client_) client_->abandon();
  if (connection_) connection_->abandon();
}

}  // namespace cofab::rpc::detail
