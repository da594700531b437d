// What a call carries besides bytes: types, errors, deadlines and metadata; and what is seen of it.
#include <fmt/format.h>

#include <numeric>

#include "rpc/fixture.hpp"

namespace test {
/// Travels as its number alone, which is smaller than it.
struct ticket {
  std::uint32_t number;
  std::uint64_t cached = 0;
};
}  // namespace test

template <>
struct cofab::rpc::codec<test::ticket> : codec<std::uint32_t> {
  using encoded_as = std::uint32_t;
  static void encode(const test::ticket& value, output& out) { codec<std::uint32_t>::encode(value.number, out); }
  static test::ticket decode(std::span<const std::byte> bytes) { return {codec<std::uint32_t>::decode(bytes)}; }
};

namespace test {
namespace {

struct extent {
  std::uint64_t offset;
  std::uint32_t length;
  bool operator==(const extent&) const = default;
};

struct record {
  std::string name;
  std::vector<extent> extents;
  std::optional<std::string> note;
  std::optional<int> owner;
  std::map<std::string, std::vector<std::string>> tags;
  std::vector<bool> flags;
  std::pair<std::string, double> pair;
  std::vector<record> children;
  bool operator==(const record&) const = default;
};

template <class T>
std::vector<std::byte> encoded(const T& value) {
  rpc::output out;
  rpc::codec<T>::encode(value, out);
  const std::span<const std::byte> bytes = rpc::detail::bytes_of(out);
  return {bytes.begin(), bytes.end()};
}

record sample_record() {
  record leaf{
      .name = "leaf", .extents = {}, .note = "", .owner = {}, .tags = {}, .flags = {}, .pair = {}, .children = {}};
  return {"root", {{1, 2}, {3, 4}}, {}, 7, {{"a", {"b", ""}}}, {true, false}, {"pi", 3.14}, {leaf, {}}};
}

TEST_CASE("rpc: a plain struct needs no codec, and no shortened or endless one decodes") {
  const std::vector<std::byte> whole = encoded(sample_record());
  CHECK(rpc::codec<record>::decode(whole) == sample_record());
  for (std::size_t size = 0; size < whole.size(); ++size)
    CHECK(refusal_of([&] { (void)rpc::codec<record>::decode(std::span(whole).first(size)); }).code ==
          errc::invalid_encoding);

  record deep{};
  for (int depth = 0; depth < 500; ++depth) {
    record outer{};
    outer.children.push_back(std::move(deep));
    deep = std::move(outer);
  }
  CHECK(contains(refusal_of([&] { (void)rpc::codec<record>::decode(encoded(deep)); }).text, "nest"));

  struct golden {
    std::uint16_t number;
    std::string text;
    std::optional<std::string> none;
    std::vector<std::string> list;
  };
  const std::vector<std::byte> bytes = encoded(golden{0x102, "ab", {}, {"c"}});
  CHECK(fmt::format("{:02x}", fmt::join(bytes, "")) == "020102000000616200000000050000000100000063");
}

TEST_CASE("rpc: a codec that derives from one of cofab's is still the user's own") {
  using labelled = std::pair<ticket, std::string>;
  const labelled back = rpc::codec<labelled>::decode(encoded(labelled{{7}, "seven"}));
  CHECK(back.first.number == 7);
  CHECK(back.second == "seven");
  using numbered = std::pair<std::uint32_t, std::string>;
  CHECK(encoded(std::vector<ticket>{{1}}).size() == 8);
  CHECK(rpc::detail::description_of<ticket>().text == "u32");
  // As a field it has a length, which a number has not.
  CHECK(rpc::detail::description_of<labelled>().text != rpc::detail::description_of<numbered>().text);
}

TEST_CASE("rpc: variants and C arrays need no codec") {
  struct mixed {
    std::variant<std::monostate, int, std::string> choice;
    std::string names[2];  // NOLINT(modernize-avoid-c-arrays)
    char key[3];           // NOLINT(modernize-avoid-c-arrays)
  };
  for (const mixed& value : {mixed{{}, {"a", ""}, "ab"}, mixed{7, {}, {}}, mixed{"text", {"", "b"}, {0, 1, 2}}}) {
    const mixed back = rpc::codec<mixed>::decode(encoded(value));
    CHECK((back.choice == value.choice && std::ranges::equal(back.names, value.names) &&
           std::ranges::equal(back.key, value.key)));
  }
  static_assert(rpc::detail::copied_whole<std::array<std::chrono::seconds, 2>>);
  static_assert(!rpc::detail::fixed_size<std::error_code> && !rpc::detail::fixed_size<int extent::*>);
}

TEST_CASE("rpc: ends that declare a method differently fail by its name, even if the sizes match") {
  struct swapped {
    std::uint32_t length;
    std::uint64_t offset;
  };
  static constexpr rpc::method<record, extent> first("first");
  service on;
  on.handlers.add(first, [](const record& given) -> task<extent> { co_return given.extents.at(0); });
  on.handlers.add(rpc::method<std::int64_t>("signed"), []() -> task<> { co_return; });
  on.handlers.add(rpc::method<void, void, int>("count"),
                  [](rpc::call call) -> task<> { co_await call.async_yield(1); });
  on.run_client([&](rpc::client client) -> task<> {
    const record argument = sample_record();
    CHECK(co_await client.async_call(first, argument) == extent{1, 2});
    const auto wrong = co_await client.async_try_call(rpc::method<record, swapped>("first"), argument);
    CHECK(wrong.code() == errc::invalid_encoding);
    CHECK(contains(wrong.message(), "first"));
    CHECK(co_await error_of(client.async_call(rpc::method<double>("signed"), 1)) == errc::invalid_encoding);
    CHECK(co_await client.open_stream(rpc::method<void, void, int>("count"), {}).async_next() == 1);
    CHECK(co_await error_of(client.open_stream(rpc::method<void, void, float>("count"), {}).async_next()) ==
          errc::invalid_encoding);
  });
}

TEST_CASE("rpc: codes reach the caller, and one from further on is not taken for this server's") {
  enum class refusal_kind : std::uint8_t { fine, not_found = 4 };
  const captured_log quiet;
  service on;
  on.handlers.add("status", []() -> task<> { co_return throw rpc::status(refusal_kind::not_found, "no\npage"); });
  on.handlers.add("zero", []() -> task<> { co_return throw rpc::status(refusal_kind::fine, "odd"); });
  on.handlers.add("own", []() -> task<> { co_return throw rpc::status(errc::out_of_range, ""); });
  on.handlers.add("errno",
                  []() -> task<> { co_return throw std::system_error(ENOSPC, std::generic_category(), "disk"); });
  on.run_client([&](rpc::client client) -> task<> {
    try {
      co_await client.async_call<void>("status", "");
      FAIL("it did not throw");
    } catch (const rpc::status& thrown) {
      CHECK(thrown.code() == std::error_code(4, rpc::status_category()));
      CHECK(thrown.text() == "no\npage");
      CHECK(contains(thrown.what(), R"("no\npage")"));
    }
    CHECK((co_await client.async_try_call<void>("own", "")).code() == errc::out_of_range);
    const rpc::outcome zero = co_await client.async_try_call<void>("zero", "");
    CHECK((!zero && zero.is(refusal_kind::fine) && !zero.is(refusal_kind::not_found) && zero.text() == "odd"));
    const rpc::outcome full = co_await client.async_try_call<void>("errno", "");
    CHECK(full.code() == std::errc::no_space_on_device);
    CHECK(full.code() == errc::call_failed);
    CHECK(full.cause() == std::error_code(ENOSPC, std::generic_category()));

    const rpc::server further(on.server);
    const session_pair ends = co_await connect(on.server, on.server);
    further.serve(ends.accepted);
    const rpc::client onward(on.server, ends.dialled);
    on.handlers.add("relay", [&] { return onward.async_call<void>("any", ""); });
    co_await further.async_drain();
    const rpc::outcome drained = co_await client.async_try_call<void>("relay", "");
    CHECK(drained.code() == errc::call_failed);
    CHECK(drained.cause() == errc::server_draining);
  });
}

TEST_CASE("rpc: a deadline and metadata reach the handler, and the hop after it") {
  service on;
  rpc::client onward;
  std::vector<std::optional<std::chrono::steady_clock::time_point>> deadlines;
  on.handlers.add("hop", [&](rpc::call call, int left) -> task<rpc::metadata> {
    deadlines.push_back(call.deadline());
    if (left == 0) co_return call.metadata();
    if (left == 2)
      co_return co_await onward.async_call<rpc::metadata>("hop", 1, call.metadata(), cofab::within(call.deadline()));
    co_return co_await onward.async_call<rpc::metadata>("hop", 0, call.onward());
  });
  on.run_client([&](rpc::client client) -> task<> {
    onward = co_await on.dial();
    const rpc::metadata trace{{"traceparent", "00-4bf9"}, {"", std::string(1, '\0')}};
    const auto deadline = on.client.now() + 1h;
    CHECK(co_await client.async_call<rpc::metadata>("hop", 2, trace, cofab::within(deadline)) == trace);
    REQUIRE(deadlines.size() == 3);
    for (const auto& seen : std::exchange(deadlines, {})) CHECK((seen >= deadline - 1ms && seen < deadline + 1min));
    CHECK((co_await client.async_call<rpc::metadata>("hop", 2)).empty());
    CHECK(deadlines == decltype(deadlines)(3));

    const rpc::metadata wordy{{"key", std::string(8192, 'x')}};
    const rpc::outcome refused = co_await client.async_try_call<void>("hop", 0, wordy);
    CHECK(refused.code() == errc::invalid_argument);
    CHECK(contains(refused.message(), "8192"));
    onward = {};
  });
}

TEST_CASE("rpc: one hook runs around calls and handlers, and the stats count both by method") {
  std::vector<std::string> seen;
  const rpc::hook around = [&seen](const rpc::call_info& call) {
    const bool calling = call.at == rpc::call_info::side::caller;
    if (calling && call.method != "hold") call.metadata["user"] = "ada";
    if (!calling && !call.metadata.contains("user")) throw rpc::status(std::errc::permission_denied, "who?");
    return [&seen, name = fmt::format("{} {}", calling ? "call" : "handler", call.method)](const rpc::outcome& how) {
      seen.push_back(name + (how ? " ok" : " failed"));
    };
  };
  service on({.hook = around});
  on.run_connected([&](cofab::session dialled, cofab::session accepted) -> task<> {
    on.handlers.serve(accepted);
    const rpc::client client(on.client, dialled, {.hook = around});
    co_await check_echo(client);
    CHECK(co_await error_of(client.async_call("hold", "")) == std::errc::permission_denied);
    CHECK(seen == std::vector<std::string>{"handler echo ok", "call echo ok", "call hold failed"});
    CHECK(on.held.empty());

    for (int name = 0; name < 300; ++name) co_await client.async_try_call(fmt::format("z{}", name), "");
    const std::vector<rpc::method_stats> called = client.stats();
    CHECK(called.size() == 257);
    CHECK((called.back().name == "(other)" && called.back().errors == 46));
    const std::vector<rpc::method_stats> served = on.handlers.stats().methods;
    REQUIRE(served.size() == 3);
    CHECK((served[1].name == "hold" && served[1].errors == 1));
    CHECK((served[2].name == "(unknown)" && served[2].calls == 300));
    for (const rpc::method_stats& echo : {called[0], served[0]}) {
      CHECK((echo.name == "echo" && echo.calls == 1 && echo.errors == 0));
      CHECK(echo.total_latency > 0ns);
      CHECK(std::reduce(echo.latency.begin(), echo.latency.end()) == 1);
    }
  });
}

}  // namespace
}  // namespace test
