#include "cxi_habits.hpp"
#include "support/stage.hpp"

using namespace test;

TEST_CASE(
    "on a provider with cxi's name and habits, the cache is left on, the VNI is named, and closing stalls nobody") {
  cxi_habits& cxi = cxi_habits::of_process();
  const scoped_variable as_sites_advise("FI_MR_CACHE_MONITOR", "userfaultfd");
  const std::vector<std::byte> key = pattern(8, 1);
  stage s({.provider = "cxi", .secret = "sesame", .auth_key = key});
  s.run([&]() -> task<> {
    session_pair ends = co_await connect(s.client, s.server);
    co_await round_trip(ends.dialled, ends.accepted);
    CHECK(ends.dialled.provider() == "cxi");
    CHECK(variable("FI_MR_CACHE_MAX_COUNT").empty());
    CHECK(cxi.auth_key == key);

    cxi.other_vni = true;
    ends.dialled.async_send("lost", asio::detached);
    CHECK(co_await error_of(ends.dialled.async_receive()) == errc::peer_lost);
    CHECK_MESSAGE(contains(ends.dialled.close_reason(), "VNI"), ends.dialled.close_reason());
    CHECK(co_await error_of(ends.accepted.async_receive()) == errc::peer_lost);
    cxi.other_vni = false;

    ends = co_await connect(s.client, s.server);
    cxi.queues_fail = true;
    ends.dialled.async_send("lost", asio::detached);
    CHECK(co_await error_of(ends.dialled.async_receive()) != success);
    cxi.queues_fail = false;

    cxi.closing_blocks = true;
    ends = {};
    ends = co_await connect(s.client, s.server);
    const std::function<bool()> closing = [&] { return cxi.closes_blocked > 0; };
    co_await until(s.client, closing);
    co_await round_trip(ends.dialled, ends.accepted);
    CHECK(cxi.closes_blocked > 0);
    cxi.closing_blocks = false;
  });
}
