// Broadcasts of --size bytes in --batch regions to --sessions other members, each in a process of its own.
//
//   local     on this host
//   switched  on the hosts of tools/switched-hosts, under which this must run
#include <fcntl.h>
#include <sched.h>

#include <fmt/ranges.h>

#include <cstring>
#include <list>

#include "experiment.hpp"

namespace cofab::bench {
namespace {

// The first byte of each broadcast says whether another follows.
constexpr std::byte goes_on{1};

/// Moves this process to that member's host, and returns where it is to listen.
std::string enter_host(const arguments& given, unsigned rank) {
  if (given.mode == "local") return "127.0.0.1:0";
  const int host = ::open(fmt::format("/run/netns/host{}", rank).c_str(), O_RDONLY | O_CLOEXEC);
  if (host < 0 || ::setns(host, CLONE_NEWNET) != 0) throw std::runtime_error("run this under tools/switched-hosts");
  return fmt::format("10.0.0.{}:0", rank + 1);
}

std::vector<region> make_regions(const runtime& fabric, const arguments& given) {
  std::vector<region> regions;
  for (std::size_t index = 0; index < given.batch; ++index) {
    const std::size_t size = (given.sizes.front() + given.batch - 1 - index) / given.batch;
    std::memset(regions.emplace_back(fabric.allocate(size)).bytes().data(), std::to_integer<int>(goes_on), size);
  }
  return regions;
}

asio::awaitable<void> follow(runtime fabric, listener door, unsigned rank, std::vector<region> regions) {
  const session root = co_await door.async_accept();
  const message hosts = co_await root.async_receive();
  const mesh members(fabric, rank, parse_hosts(hosts.text()), door);
  while (regions.front().bytes().front() == goes_on) co_await members.async_broadcast(0, regions);
}

asio::awaitable<figures> lead(runtime fabric, listener door, std::vector<std::string> hosts, const arguments& given) {
  const std::vector<region> regions = make_regions(fabric, given);
  const std::string list = fmt::format("{}", fmt::join(hosts, ","));
  // None may have the list and dial another before that has accepted our session.
  std::vector<session> others;
  for (const std::string& host : std::span(hosts).subspan(1)) others.push_back(co_await fabric.async_connect(host));
  for (const session& other : others) co_await other.async_send(list);
  others.clear();
  const mesh members(fabric, 0, hosts, door);
  co_await members.async_broadcast(0, regions);
  measure::meter pace(given.duration);
  for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began))
    co_await members.async_broadcast(0, regions);
  const figures found = figures_of(pace, given.sizes.front(), pace.admitted());
  regions.front().bytes().front() = {};
  co_await members.async_broadcast(0, regions);
  co_return found;
}

std::vector<figures> run_members(const arguments& given) {
  constexpr std::size_t too_many_threads_to_pin = CPU_SETSIZE;
  std::list<measure::local_server> others;
  for (unsigned rank = 1; rank <= given.sessions; ++rank) {
    const auto serve = [&given, rank](const measure::announce& listening) {
      const std::string address = enter_host(given, rank);
      asio::io_context io{1};
      const runtime fabric(io, {.provider = given.provider});
      listener door = fabric.listen(address);
      std::vector<region> regions = make_regions(fabric, given);
      listening(door.address());
      asio::co_spawn(io, follow(fabric, std::move(door), rank, std::move(regions)), rethrow);
      io.run();
    };
    others.emplace_back(serve, too_many_threads_to_pin);
  }
  const std::string address = enter_host(given, 0);
  asio::io_context io{1};
  const runtime fabric(io, {.provider = given.provider});
  listener door = fabric.listen(address);
  std::vector<std::string> hosts{door.address()};
  for (const measure::local_server& other : others) hosts.push_back(other.address());
  std::vector<figures> results;
  asio::co_spawn(io, lead(fabric, std::move(door), hosts, given),
                 [&](const std::exception_ptr& failure, figures found) {
                   rethrow(failure);
                   results.push_back(std::move(found));
                 });
  io.run();
  for (measure::local_server& other : others) other.stop();
  return results;
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "Broadcasts in a mesh", {"local", "switched"},
                                   cofab::bench::run_members);
}
