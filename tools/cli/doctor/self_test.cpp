#include "cli/doctor/self_test.hpp"

#include <stdexcept>

#include "cli/doctor/exchange.hpp"
#include "cli/doctor/promises.hpp"
#include "cli/doctor/rdma_devices.hpp"
#include "cli/failure_text.hpp"
#include "cli/perf/pattern.hpp"
#include "cli/run_loop.hpp"
#include "link/interfaces.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"
#include "support/settings.hpp"

namespace cofab::cli::doctor {
namespace {

constexpr std::size_t most_sessions = 16;
constexpr std::size_t longest_quote = 600;
/// Makes a transfer start on an odd byte, just before a page ends.
constexpr std::size_t odd_offset = largest_offset - 3;

struct damage : std::runtime_error {
  damage() : runtime_error("the bytes that arrived are not those that were sent") {}
};

/// Longer than the library takes to notice a dead peer, which it explains better.
std::chrono::milliseconds step_limit(const runtime& fabric) { return 2 * fabric.settings().peer_timeout.value(); }

std::vector<std::byte> patterned(std::size_t size, std::uint64_t seed) {
  std::vector<std::byte> bytes(size);
  perf::fill_pattern(bytes, seed);
  return bytes;
}

bool matches(const message& arrived, std::size_t size, std::uint64_t seed) {
  return arrived.size() == size && perf::has_pattern(arrived.bytes(), seed);
}

/// A self-test ends by throwing: asio::error::eof when the client is done.
asio::awaitable<void> answer_requests(runtime fabric, session peer, bool& saw_damage) {
  const auto limit = step_limit(fabric);
  const message hello = co_await peer.async_receive(within(limit));
  if (hello.text() == promises_greeting) co_return co_await serve_promises(fabric, peer);
  if (hello.text() != greeting) throw std::invalid_argument("the client is not this version of cofab doctor");
  const region memory = fabric.allocate(region_size, access::remote_read_write);
  const std::vector<std::byte> descriptor = memory.remote().encode();
  co_await peer.async_send(intact, within(limit));
  co_await peer.async_send(descriptor, within(limit));
  for (;;) {
    const message text = co_await peer.async_receive(within(limit));
    const request asked = decode_request(text.text());
    bool sound = true;
    if (asked.what == step::echo) {
      const message arrived = co_await peer.async_receive(within(limit));
      sound = matches(arrived, asked.size, asked.seed);
    } else if (asked.what == step::fill) {
      lay_out(memory.bytes(), asked);
    } else {
      sound = is_laid_out(memory.bytes(), asked);
    }
    saw_damage = saw_damage || !sound;
    const std::string_view answer = sound ? intact : damaged;
    co_await peer.async_send(answer, within(limit));
    if (asked.what != step::echo) continue;
    const std::vector<std::byte> reply = patterned(asked.size, asked.seed + 1);
    co_await peer.async_send(reply, within(limit));
  }
}

asio::awaitable<void> serve_client(runtime fabric, session peer, const server_events& events) {
  const std::string client = peer.peer_address();
  std::string complaint;
  bool saw_damage = false;
  try {
    co_await answer_requests(fabric, peer, saw_damage);
  } catch (const std::exception& failure) {
    const auto* const coded = dynamic_cast<const std::system_error*>(&failure);
    if (!coded || coded->code() != asio::error::eof) complaint = failure_text(failure, peer);
  }
  if (!complaint.empty() && peer.is_open()) static_cast<void>(peer.try_send(complaint));
  if (events.served) events.served(client, saw_damage ? damage().what() : complaint);
}

asio::awaitable<void> accept_clients(runtime fabric, listener door, const server_events& events) {
  for (;;) {
    const session peer = co_await door.async_accept();
    asio::co_spawn(fabric.get_executor(), serve_client(fabric, peer, events), [](const std::exception_ptr& failure) {
      if (failure) std::rethrow_exception(failure);
    });
  }
}

class client {
 public:
  client(const runtime& fabric, test_result& result) : fabric_(fabric), limit_(step_limit(fabric)), result_(result) {}

  asio::awaitable<void> run() {
    try {
      doing_ = "connecting";
      peer_ = co_await fabric_.async_connect(result_.address);
      co_await greet();
      for (const std::size_t size : sizes_to_test(link_mtu())) {
        result_.failed_size = size;
        co_await echo(size);
        if (size > 0 && size <= largest_transfer) {
          co_await read_and_write(0, size);
          co_await read_and_write(odd_offset, size);
        }
        result_.sizes.push_back(size);
      }
      result_.failed_size = 0;
      co_await note_rails();
      doing_ = "closing";
      co_await peer_.async_close(within(limit_));
    } catch (const std::exception& failure) {
      result_.failure = fmt::format("{}: {}", doing_, failure_text(failure, peer_));
      result_.damaged = dynamic_cast<const damage*>(&failure) != nullptr;
      if (const auto* const coded = dynamic_cast<const std::system_error*>(&failure)) result_.code = coded->code();
    }
    // So that the server hears of the end, whatever it was.
    std::error_code ignored;
    auto briefly = within(std::chrono::seconds(1), asio::redirect_error(asio::use_awaitable, ignored));
    if (peer_.is_open()) co_await peer_.async_close(briefly);
  }

 private:
  asio::awaitable<void> greet() {
    result_.provider = peer_.provider();
    doing_ = "greeting the server";
    co_await peer_.async_send(greeting, within(limit_));
    try {
      co_await expect_intact();
    } catch (const std::system_error&) {
      throw error(
          errc::incompatible_peer,
          "the session opened, so the network works; but that cofab program does not answer as cofab doctor does");
    }
    const message descriptor = co_await peer_.async_receive(within(limit_));
    theirs_ = remote_region::decode(descriptor.bytes());
    doing_ = "registering memory";
    ours_ = fabric_.allocate(region_size);
  }

  // Every attempt ends within connect_timeout.
  asio::awaitable<void> note_rails() {
    using enum rail_status::state_type;
    for (result_.rails = peer_.rails(); std::ranges::count(result_.rails, connecting, &rail_status::state) != 0;
         result_.rails = peer_.rails()) {
      co_await fabric_.async_sleep(std::chrono::milliseconds(10));
    }
  }

  [[nodiscard]] std::size_t link_mtu() const {
    const auto peer = detail::numeric_address(detail::split_address(peer_.peer_address()));
    return peer ? interface_mtu(detail::interface_of(detail::route_source(*peer))) : 0;
  }

  asio::awaitable<void> expect_intact() {
    const message answer = co_await peer_.async_receive(within(limit_));
    if (answer.text() == damaged) throw damage();
    if (answer.text() != intact) {
      throw std::runtime_error(fmt::format("the server answered {:?}", answer.text().substr(0, longest_quote)));
    }
  }

  asio::awaitable<void> ask(request asked) {
    const std::string text = encode(asked);
    co_await peer_.async_send(text, within(limit_));
    if (asked.what == step::echo) {
      const std::vector<std::byte> bytes = patterned(asked.size, asked.seed);
      // A server that refuses the request may have closed already, and its answer says why.
      std::error_code failure;
      auto token = within(limit_, asio::redirect_error(asio::use_awaitable, failure));
      co_await peer_.async_send(bytes, token);
      if (failure && failure != asio::error::eof) throw std::system_error(failure);
    }
    co_await expect_intact();
  }

  asio::awaitable<void> echo(std::size_t size) {
    doing_ = fmt::format("sending a message of {} bytes", size);
    const request asked{step::echo, 0, size, seed_ += 2};
    co_await ask(asked);
    doing_ = fmt::format("receiving a message of {} bytes", size);
    const message reply = co_await peer_.async_receive(within(limit_));
    if (!matches(reply, size, asked.seed + 1)) throw damage();
  }

  asio::awaitable<void> read_and_write(std::size_t offset, std::size_t size) {
    const region here = ours_.slice(offset, size);
    const remote_region there = theirs_.slice(offset, size);
    const request to_read{step::fill, offset, size, seed_ += 2};
    const request to_write{step::verify, offset, size, to_read.seed + 1};

    doing_ = fmt::format("reading {} bytes at offset {}", size, offset);
    lay_out(ours_.bytes(), to_write);  // Anything but what the read is to bring.
    co_await ask(to_read);
    co_await peer_.async_read(there, here, within(limit_));
    if (!is_laid_out(ours_.bytes(), to_read)) throw damage();

    doing_ = fmt::format("writing {} bytes at offset {}", size, offset);
    lay_out(ours_.bytes(), to_write);
    co_await peer_.async_write(here, there, within(limit_));
    co_await ask(to_write);
  }

  runtime fabric_;
  std::chrono::milliseconds limit_;
  test_result& result_;
  std::string doing_;
  session peer_;
  region ours_;
  remote_region theirs_;
  std::uint64_t seed_ = 0;
};

asio::awaitable<void> test_each(runtime fabric, std::vector<test_result>& results, bool serve_too) {
  static const server_events unheard;
  for (test_result& result : results) {
    listener door;
    if (serve_too) {
      try {
        door = fabric.listen(result.address);
      } catch (const error& failure) {
        result.failure = fmt::format("listening: {}", failure.what());
        result.code = failure.code();
        continue;
      }
      result.address = door.address();
      asio::co_spawn(fabric.get_executor(), accept_clients(fabric, door, unheard), asio::detached);
    }
    client tester(fabric, result);
    co_await tester.run();
    // A client hears only that the server is busy.
    if (door && result.code == errc::peer_busy)
      result.failure += "; the server refused it: " + detail::internals::core(fabric)->last_refusal();
    if (door) door.close();
  }
}

// One runtime is both ends of a local test, since a second io_uring might not fit the memlock limit.
std::vector<test_result> run_tests(const options& settings, const std::vector<std::string>& addresses, bool serve_too) {
  std::vector<test_result> results(addresses.size());
  for (std::size_t index = 0; index < addresses.size(); ++index) results[index].address = addresses[index];
  asio::io_context io{1};
  const runtime fabric{io, with_test_limits(settings)};
  run_loop(io, test_each(fabric, results, serve_too));
  return results;
}

asio::awaitable<void> announce_and_serve(runtime fabric, listener door, const server_events& events) {
  events.listening(door.address());
  co_await accept_clients(fabric, door, events);
}

}  // namespace

options with_test_limits(options settings) {
  settings.max_message_size = largest_message;
  settings.max_sessions = most_sessions;
  // It is the fabric that is in question, even between two ends on this host.
  if (!detail::resolve_settings(settings).ring_only()) settings.same_host = false;
  return settings;
}

local_server::local_server(const options& settings, const std::string& address) {
  static const server_events unheard;
  const runtime fabric{io_, with_test_limits(settings)};
  const listener door = fabric.listen(address);
  address_ = door.address();
  asio::co_spawn(io_, accept_clients(fabric, door, unheard), asio::detached);
  thread_ = std::jthread([this] { io_.run(); });
}

std::vector<test_result> test_locally(const options& settings, const std::vector<std::string>& addresses) {
  return run_tests(settings, addresses, true);
}

test_result test_against(const options& settings, const std::string& peer) {
  return run_tests(settings, {peer}, false).front();
}

void serve_tests(const options& settings, const std::string& address, const server_events& events) {
  asio::io_context io{1};
  const runtime fabric{io, with_test_limits(settings)};
  run_loop(io, announce_and_serve(fabric, fabric.listen(address), events));
}

}  // namespace cofab::cli::doctor
