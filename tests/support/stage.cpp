#include "support/stage.hpp"

namespace test {

void run(asio::io_context& io, const std::function<task<>()>& body) {
  const auto finished = std::make_shared<bool>(false);
  asio::co_spawn(io, body(), [finished](const std::exception_ptr& failure) {
    *finished = true;
    if (failure) std::rethrow_exception(failure);
  });
  io.restart();
  io.run_for(patient(90s));
  REQUIRE_MESSAGE(*finished, "the test did not finish");
  CHECK_MESSAGE(io.stopped(), "something kept io.run() from returning");
}

task<session_pair> connect(cofab::runtime from, cofab::runtime to, std::string address) {
  const cofab::listener listener = to.listen(address);
  session_pair ends;
  ends.dialled = co_await from.async_connect(listener.address());
  ends.accepted = co_await listener.async_accept();
  co_return ends;
}

void stage::run_connected(const std::function<task<>(cofab::session, cofab::session)>& body) {
  run([&]() -> task<> {
    session_pair ends = co_await connect(client, server);
    co_await body(std::move(ends.dialled), std::move(ends.accepted));
  });
}

struct pending::state {
  asio::cancellation_signal signal;
  bool done = false;
  std::error_code code;
  std::exception_ptr failure;
  cofab::message message;
  cofab::session session;
  std::uint64_t number = 0;
  std::weak_ptr<asio::steady_timer> waiter;
};

asio::cancellation_slot pending::handler::get_cancellation_slot() const noexcept { return shared->signal.slot(); }

void pending::handler::operator()(std::error_code code) const {
  CHECK_MESSAGE(!shared->done, "an operation completed twice");
  shared->done = true;
  shared->code = code;
  if (const auto waiter = shared->waiter.lock()) waiter->cancel();
}

void pending::handler::operator()(std::error_code code, cofab::message received) const {
  shared->message = std::move(received);
  (*this)(code);
}

void pending::handler::operator()(std::error_code code, cofab::session made) const {
  shared->session = std::move(made);
  (*this)(code);
}

void pending::handler::operator()(std::error_code code, std::uint64_t before) const {
  shared->number = before;
  (*this)(code);
}

void pending::handler::operator()(const std::exception_ptr& failure) const {
  shared->failure = failure;
  (*this)(std::error_code());
}

pending::pending() : state_(std::make_shared<state>()) {}
bool pending::done() const { return state_->done; }
void pending::cancel(asio::cancellation_type type) const { state_->signal.emit(type); }
cofab::message& pending::message() const { return state_->message; }
cofab::session& pending::session() const { return state_->session; }
std::uint64_t pending::number() const { return state_->number; }

task<std::error_code> pending::result() const {
  const std::shared_ptr<state> shared = state_;
  if (!shared->done) {
    const auto executor = co_await asio::this_coro::executor;
    const auto waiter = std::make_shared<asio::steady_timer>(executor, asio::steady_timer::time_point::max());
    shared->waiter = waiter;
    asio_code woken;
    co_await waiter->async_wait(asio::redirect_error(asio::use_awaitable, woken));
  }
  try {
    if (shared->failure) std::rethrow_exception(shared->failure);
  } catch (const thrown& failure) {
    co_return failure.code();
  }
  co_return shared->code;
}

pending spawn(const cofab::runtime& on, task<> body) {
  pending started;
  asio::co_spawn(on.get_executor(), std::move(body), started.token());
  return started;
}

refusal refusal_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const cofab::error& failure) {
    return {failure.code(), failure.what()};
  }
  return {};
}

task<> until(cofab::runtime on, const std::function<bool()>& condition) {
  while (!condition()) co_await on.async_sleep(200us);
}

task<> until_touched(cofab::runtime on, std::span<const std::byte> memory) {
  while (all_zero(memory)) co_await on.async_sleep(200us);
}

task<> warm_rail(cofab::runtime on, cofab::session peer, cofab::remote_region readable) {
  if (!direct_rails()) co_return;
  const cofab::region into = on.allocate(past_frames);
  REQUIRE(!peer.rails().empty());
  const std::uint64_t before = peer.rails().front().bytes;
  while (peer.rails().front().bytes == before) co_await peer.async_read(readable, into);
}

task<> warm_rail(stage& s, cofab::session of_client) {
  if (!direct_rails()) co_return;
  const cofab::region readable = s.server.allocate(past_frames, access::remote_read);
  co_await warm_rail(s.client, of_client, readable.remote());
}

task<> round_trip(cofab::session a, cofab::session b) {
  for (int leg = 0; leg < 3; ++leg, std::swap(a, b)) {
    co_await a.lane(1).async_send("ping");
    co_await b.lane(1).async_receive();
  }
}

}  // namespace test
