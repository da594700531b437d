// What the two ends of a call may take from each other: only values, of the types they expect, and no secrets.
#include <fmt/format.h>

#include <complex>

#include "rpc/fixture.hpp"

namespace test {
namespace {

template <class T>
std::string bytes_for(const T& value) {
  rpc::output out;
  rpc::codec<T>::encode(value, out);
  const std::span<const std::byte> bytes = rpc::detail::bytes_of(out);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <class T>
T decoded(std::string_view bytes) {
  return rpc::codec<T>::decode(std::as_bytes(std::span(bytes)));
}

/// Fills an object with the canary, so that whatever `set` leaves alone shows.
template <class T, class Set>
void check_only_values_travel(std::size_t size, Set set) {
  std::vector<T> rows(3);
  std::memset(static_cast<void*>(rows.data()), canary, rows.size() * sizeof(T));
  for (T& next : rows) set(next);
  const std::string one = bytes_for(rows[0]);
  CHECK(one.size() == size);
  CHECK(bytes_for(rows).find(static_cast<char>(canary)) == std::string::npos);
  CHECK(bytes_for(std::span(rows)) == bytes_for(rows));
  CHECK(bytes_for(decoded<T>(one)) == one);
  CHECK(bytes_for(decoded<std::vector<T>>(bytes_for(rows))) == bytes_for(rows));
}

struct row {
  std::uint8_t kind;
  std::uint64_t id;
};

TEST_CASE("rpc: padding and unused bytes never travel") {
  const auto set_row = [](row& next) { next.kind = 1, next.id = 2; };
  check_only_values_travel<row>(9, set_row);
  check_only_values_travel<std::array<row, 2>>(18, [&](auto& both) { std::ranges::for_each(both, set_row); });
  struct nested {
    char name[3];  // NOLINT(modernize-avoid-c-arrays)
    row rows[2];   // NOLINT(modernize-avoid-c-arrays)
  };
  check_only_values_travel<nested>(21, [&](nested& next) {
    std::ranges::fill(next.name, 'n');
    std::ranges::for_each(next.rows, set_row);
  });
  // Its fields' sizes add up to its own, and yet a byte is padding.
  struct bits {
    std::uint8_t low : 4;
    std::uint8_t high : 4;
    std::uint16_t rest;
  };
  check_only_values_travel<bits>(4, [](bits& next) { next.low = 1, next.high = 2, next.rest = 3; });
  check_only_values_travel<std::optional<int>>(0, [](std::optional<int>& next) { new (&next) std::optional<int>; });
  check_only_values_travel<long double>(std::numeric_limits<long double>::digits == 64 ? 10 : sizeof(long double),
                                        [](long double& next) { next = 1; });

  rpc::output used;
  std::ranges::fill(used.extend(100), std::byte{canary});
  used = {};
  CHECK(all_zero(used.extend(100)));
}

TEST_CASE("rpc: values without padding travel as they lie in memory") {
  struct dense {
    std::uint32_t number;
    float weight;
    std::chrono::nanoseconds age;
    std::complex<double> place;
  };
  std::vector<dense> all(5000, {1, 2, 3ns, {4, 5}});
  all.back().number = 6;
  const std::string bytes = bytes_for(all);
  CHECK((bytes == std::string_view(reinterpret_cast<const char*>(all.data()), all.size() * sizeof(dense))));
  CHECK((bytes_for(decoded<std::vector<dense>>(bytes)) == bytes));
  const std::string misaligned = ' ' + bytes;
  CHECK((bytes_for(decoded<std::vector<dense>>(std::string_view(misaligned).substr(1))) == bytes));
}

/// Changes one byte of a value's encoding.
template <class T>
std::error_code refusal_with(const T& value, std::size_t at, int byte) {
  std::string bytes = bytes_for(value);
  CHECK(bytes_for(decoded<T>(bytes)) == bytes);
  bytes.at(at) = static_cast<char>(byte);
  return refusal_of([&] { (void)decoded<T>(bytes); }).code;
}

TEST_CASE("rpc: bytes that are no value of their type do not decode") {
  struct switches {
    std::uint8_t number;
    bool on;
  };
  enum class answer : bool { no, yes };
  CHECK(refusal_with(true, 0, 2) == errc::invalid_encoding);
  CHECK(refusal_with(switches{1, true}, 1, 2) == errc::invalid_encoding);
  CHECK(refusal_with(std::vector<switches>(2), 3, 2) == errc::invalid_encoding);
  CHECK(refusal_with(std::array<bool, 2>{}, 1, 255) == errc::invalid_encoding);
  CHECK(refusal_with(answer::yes, 0, 2) == errc::invalid_encoding);
  CHECK(refusal_with(std::variant<std::uint8_t, char>('x'), 0, 2) == errc::invalid_encoding);
  if (std::numeric_limits<long double>::digits == 64) CHECK(refusal_with(1.0L, 7, 0) == errc::invalid_encoding);
#ifndef __clang__
  enum colour { red, green, blue };  // NOLINT(performance-enum-size)
  enum slope { down = -2, up = 1 };  // NOLINT(performance-enum-size)
  CHECK(refusal_with(blue, 0, 3) == success);
  CHECK(refusal_with(blue, 0, 4) == errc::invalid_encoding);
  CHECK(refusal_with(down, 0, -3) == errc::invalid_encoding);
  CHECK(refusal_with(up, 0, 2) == errc::invalid_encoding);
#endif
}

TEST_CASE("rpc: types are compared under plain names too, and bytes reach any handler") {
  struct transfer {
    std::uint64_t from;
    std::uint64_t to;
  };
  struct reversed {
    std::uint64_t to;
    std::uint64_t from;
  };
  struct alike {
    std::uint64_t from;
    std::uint64_t to;
  };
  service on;
  int ran = 0;
  on.handlers.add("twice", [&](std::uint64_t number) -> task<std::uint64_t> { co_return ++ran, 2 * number; });
  on.handlers.add(rpc::method<transfer>("move"), [](transfer /*what*/) -> task<> { co_return; });
  on.handlers.add("raw", [](std::span<const std::byte> all) -> task<std::span<const std::byte>> { co_return all; });
  on.handlers.add("count", [](rpc::call call) -> task<> { co_await call.async_yield(1); });
  on.run_client([&](rpc::client client) -> task<> {
    const rpc::outcome wrong = co_await client.async_try_call<std::uint64_t>("twice", 21.0);
    CHECK(wrong.code() == errc::invalid_encoding);
    CHECK((contains(wrong.message(), "u64 -> u64") && contains(wrong.message(), "f64 -> u64")));
    CHECK(co_await error_of(client.async_call<double>("twice", std::uint64_t{21})) == errc::invalid_encoding);
    CHECK(co_await error_of(client.async_call(rpc::method<double>("twice"), 21)) == errc::invalid_encoding);
    CHECK(ran == 0);
    CHECK(co_await error_of(client.async_call("echo", 21.0)) == errc::invalid_encoding);
    CHECK(co_await error_of(client.async_call(rpc::method<reversed>("move"), {1, 2})) == errc::invalid_encoding);
    CHECK(co_await error_of(client.async_call("move", reversed{1, 2})) == errc::invalid_encoding);
    CHECK(co_await error_of(client.open_stream<float>("count", "").async_next()) == errc::invalid_encoding);

    co_await client.async_call(rpc::method<alike>("move"), {1, 2});
    const std::string number = bytes_for(std::uint64_t{21});
    CHECK(co_await client.async_call<std::uint64_t>("twice", number) == 42);
    CHECK((co_await client.async_call("twice", std::as_bytes(std::span(number)))).size() == 8);
    CHECK(co_await client.async_call<double>("raw", 21.0) == 21.0);
    CHECK((co_await client.open_stream<rpc::payload>("count", "").async_next())->size() == sizeof(int));
  });
}

// NOLINTBEGIN(modernize-avoid-c-arrays)
TEST_CASE("rpc: a char array is sent exactly, less a string literal's last zero") {
  static constexpr struct {
    char full[4] = {'a', 'b', 'c', 'd'};
    char zeros[4] = {'a', 0, 'c', 'd'};
    char after[2] = "x";
  } keys;
  static constexpr rpc::method<std::string, std::string> echo("echo");
  service on;
  on.handlers.add("items", [](rpc::call call) -> task<> { co_await call.async_yield(keys.zeros); });
  on.run_client([&](rpc::client client) -> task<> {
    const std::string zeros(keys.zeros, 4);
    CHECK(co_await client.async_call<std::string>("echo", keys.full) == "abcd");
    CHECK(co_await client.async_call<std::string>("echo", keys.zeros) == zeros);
    CHECK(co_await client.async_call<std::string>("echo", "a\0cd") == zeros);
    CHECK(co_await client.async_call(echo, keys.full) == "abcd");
    CHECK(co_await client.async_call(echo, "a\0cd") == zeros);
    CHECK(co_await client.open_stream<std::string>("items", "").async_next() == zeros);
  });
}
// NOLINTEND(modernize-avoid-c-arrays)

struct fussy {};

}  // namespace
}  // namespace test

template <>
struct cofab::rpc::codec<test::fussy> {
  static test::fussy decode(std::span<const std::byte> /*bytes*/) { throw std::runtime_error("hunter2\n"); }
};

namespace test {
namespace {

TEST_CASE("rpc: an exception's text goes to the server's log, and its caller gets a reference to that line") {
  service on({.hook = [](const rpc::call_info& call) {
    if (call.method == "hooked") throw std::runtime_error("hunter2\n");
    return std::function<void(const rpc::outcome&)>();
  }});
  on.handlers.add("plain", []() -> task<> { co_return throw std::runtime_error("postgres://app:hunter2\n"); });
  on.handlers.add("errno",
                  []() -> task<> { co_return throw std::system_error(ENOENT, std::generic_category(), "hunter2\n"); });
  on.handlers.add("own", []() -> task<> { co_return throw cofab::error(errc::unreachable, "hunter2\n"); });
  on.handlers.add("decoded", [](fussy /*argument*/) -> task<> { co_return; });
  on.handlers.add("hooked", []() -> task<> { co_return; });
  on.handlers.add("meant", []() -> task<> { co_return throw rpc::status(7, "for you"); });
  const captured_log log;
  on.run_client([&](rpc::client client) -> task<> {
    for (const std::string method : {"plain", "errno", "own", "decoded", "hooked"}) {
      const rpc::outcome told = co_await client.async_try_call<void>(method, "");
      CHECK(told.code() == (method == "decoded" ? errc::invalid_encoding : errc::call_failed));
      CHECK((told.code() == std::errc::no_such_file_or_directory) == (method == "errno"));
      const std::string text = told.message();
      CHECK_MESSAGE(!contains(text, "hunter2"), text);
      const std::size_t at = text.find("reference ");
      REQUIRE(at != std::string::npos);
      const std::string& line = log.lines.back();
      CHECK_MESSAGE((contains(line, text.substr(at, 26)) && contains(line, "hunter2\\n") && contains(line, method)),
                    line);
    }
    const std::size_t logged = log.lines.size();
    CHECK((co_await client.async_try_call<void>("meant", "")).text() == "for you");
    CHECK(log.lines.size() == logged);
  });
}

}  // namespace
}  // namespace test
