// What more threads cost a service.
//
//   offload, post  an empty function on a pool and back: by cofab::offload, and by asio::post each way
//   group, server  calls for each thread: of a server_group with two, and of one rpc::server. Each thread has its own
//                  client, so that two cores are enough.
#include "experiment.hpp"

namespace cofab::bench {
namespace {

asio::awaitable<figures> visit_pool(asio::thread_pool& pool, const arguments& given) {
  const auto nothing = [] {};
  const auto there_and_back = [&pool](auto handler) {
    const auto home = asio::get_associated_executor(handler);
    asio::post(pool, [home, handler = std::move(handler)]() mutable { asio::post(home, std::move(handler)); });
  };
  const auto stay = asio::make_work_guard(co_await asio::this_coro::executor);
  const bool offloads = given.mode == "offload";
  figures found;
  for (const measure::seconds length : {given.duration / 5, given.duration}) {
    measure::meter pace(length);
    for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began)) {
      if (offloads) {
        co_await offload(pool, nothing);
      } else {
        co_await asio::async_initiate<const asio::use_awaitable_t<>&, void()>(there_and_back, asio::use_awaitable);
      }
    }
    found = figures_of(pace, 0, pace.admitted());
  }
  co_return found;
}

figures time_visits(const arguments& given) {
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  asio::thread_pool pool(1);
  auto found = asio::co_spawn(io, visit_pool(pool, given), asio::use_future);
  io.run();
  return found.get();
}

double thread_seconds() {
  timespec used{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return static_cast<double>(used.tv_sec) + (static_cast<double>(used.tv_nsec) / 1e9);
}

asio::awaitable<void> keep_calling(rpc::client client, std::string argument, std::uint64_t& answered) {
  for (;; ++answered) co_await client.async_call("echo", argument);
}

/// Its figures are this thread's.
asio::awaitable<void> call_own_server(runtime on, rpc::server server, const arguments& given, std::uint64_t& answered,
                                      figures& found) {
  const listener door = on.listen("127.0.0.1:0");
  server.serve(door);
  const rpc::client client(on, co_await on.async_connect(door.address()));
  for (std::size_t count = 0; count < std::max<std::size_t>(given.depth, 1); ++count)
    asio::co_spawn(on.get_executor(), keep_calling(client, std::string(given.sizes.front(), 'x'), answered),
                   asio::detached);
  co_await on.async_sleep(given.duration / 5);
  answered = 0;
  const measure::meter pace(given.duration);
  const double used = thread_seconds();
  co_await on.async_sleep(given.duration);
  found = figures_of(pace, given.sizes.front(), answered);
  found["per_cpu_second"] = static_cast<double>(answered) / (thread_seconds() - used);
}

figures count_calls(const arguments& given) {
  struct alignas(128) of_thread {
    std::uint64_t answered = 0;
    figures found;
  };
  const bool grouped = given.mode == "group";
  std::vector<of_thread> threads(grouped ? 2 : 1);
  runtime_group group(threads.size(), {.provider = given.provider}, affinity::one_cpu_each);
  const std::optional<rpc::server_group> servers = grouped ? std::optional(rpc::server_group(group)) : std::nullopt;
  group.run([&](std::size_t index) {
    const rpc::server server = servers ? (*servers)[index] : rpc::server(group[index]);
    server.add("echo", [](std::string_view text) -> asio::awaitable<std::string_view> { co_return text; });
    return call_own_server(group[index], server, given, threads[index].answered, threads[index].found);
  });
  figures mean;
  for (const of_thread& next : threads) {
    for (const auto& [name, value] : next.found) mean[name] += value / static_cast<double>(threads.size());
  }
  return mean;
}

std::vector<figures> run_mode(const arguments& given) {
  return {given.mode == "offload" || given.mode == "post" ? time_visits(given) : count_calls(given)};
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  using namespace cofab::bench;
  return run_program(argc, argv, "What more threads cost a service", {"offload", "post", "group", "server"}, run_mode);
}
