// The parts of `cofab perf` that its own command line cannot show to be right.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <set>
#include <stdexcept>

#include "cli/perf/control.hpp"
#include "cli/perf/pattern.hpp"
#include "measure/meter.hpp"
#include "measure/scatter.hpp"

using namespace cofab::cli::perf;
using namespace cofab::measure;
using namespace std::chrono_literals;

TEST_CASE("a quantile is within 0.2% of its sample, at every magnitude") {
  for (std::int64_t length = 1; length < std::int64_t{1} << 61; length += (length / 7) + 1) {
    histogram times;
    times.add(std::chrono::nanoseconds(length));
    CHECK(std::abs((times.quantile_us(0.5) * 1e3 / static_cast<double>(length)) - 1) < 0.002);
  }
}

TEST_CASE("quantiles go by rank") {
  histogram times;
  for (int i = 0; i < 989; ++i) times.add(100ns);
  for (int i = 0; i < 10; ++i) times.add(200ns);
  times.add(300ns);
  CHECK(times.quantile_us(0.5) == 0.1);
  CHECK(times.quantile_us(0.99) == 0.2);
  CHECK(times.quantile_us(0.999) == 0.2);
  CHECK(times.quantile_us(1) == 0.3);
}

TEST_CASE("a meter admits at least one operation, counts them, and stays stopped") {
  for (const seconds length : {seconds(0), seconds(0.01)}) {
    meter pace(length);
    std::uint64_t count = 0;
    while (pace.admit()) ++count;
    CHECK(pace.elapsed() >= length);
    CHECK_FALSE(pace.admit());
    CHECK(count >= 1);
    CHECK(pace.admitted() == count);
  }
}

TEST_CASE("scattered entries are distinct, apart and inside their extent") {
  const scatter layout{10'000, 4096};
  std::set<std::size_t> here;
  std::set<std::size_t> there;
  for (std::size_t i = 0; i < layout.entries; ++i) {
    here.insert(layout.client_offset(i));
    there.insert(layout.server_offset(i));
  }
  CHECK(here == there);
  CHECK(here.size() == layout.entries);
  CHECK(*std::next(here.begin()) == 2 * layout.entry_size);
  CHECK(*here.rbegin() + layout.entry_size == layout.extent());
}

TEST_CASE("a pattern shows a change in any byte, another seed and a shift") {
  std::vector<std::byte> bytes(21);
  fill_pattern(bytes, 7);
  CHECK(has_pattern(bytes, 7));
  CHECK_FALSE(has_pattern(bytes, 8));
  CHECK_FALSE(has_pattern(std::span(bytes).subspan(8), 7));
  for (std::byte& one : bytes) {
    one = ~one;
    CHECK_FALSE(has_pattern(bytes, 7));
    one = ~one;
  }
}

TEST_CASE("the server refuses a plan past its limits") {
  const auto refuses = [](const std::string& request, const char* complaint) {
    CHECK_THROWS_WITH_AS(decode_plan(request), doctest::Contains(complaint), std::invalid_argument);
  };
  CHECK(decode_plan(encode(plan{.test = "write", .size = max_size, .depth = 4})).size == max_size);
  refuses(encode(plan{.test = "write", .size = max_size, .depth = 5}), "the limit is 4G");
  refuses(encode(plan{.test = "write", .size = max_size + 1}), "sizes from 1 to 1G");
  refuses(encode(plan{.test = "rate", .depth = 0}), "depth from 1 to 4096");
  refuses(encode(plan{.test = "rate", .depth = max_depth + 1}), "depth from 1 to 4096");
  refuses(encode(plan{.test = "read", .size = 2, .batch = std::size_t{1} << 63U}), "entries in flight");
  refuses(encode(plan{.test = "rate", .batch = 1}), "no batched form");
  refuses(encode(plan{.test = "\033[2J"}), R"(no test called "\x1b[2J")");
  refuses(R"({"cofab_perf": 1, "test": "rate", "size": -1})", "size is not a whole number");
  refuses(R"({"cofab_perf": 2})", "the same release");
  refuses("hello", "not cofab perf");
  refuses(std::string(1'000'000, '['), "too long");
}
