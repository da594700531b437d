#pragma once

#include <fmt/format.h>

#include <random>

#include "pages.hpp"

namespace pages {

/// A client that checks every page it gets, and that nothing touches its pages after a call has ended.
class exercise {
 public:
  struct settings {
    std::size_t pages = 4096;
    unsigned rounds = 20;
    double deadline_ms = 10;
    bool show_rails = false;
  };

  exercise(const cofab::runtime& runtime, rpc::channel replicas, const settings& given)
      : given_(given),
        client_(std::move(replicas)),
        pool_(runtime.allocate(2 * given_.pages * page_size, cofab::access::remote_read_write)),
        names_(given_.pages) {}

  asio::awaitable<void> run() {
    const limit deadline(given_.deadline_ms);
    co_await ping();
    for (unsigned round = 0; round < given_.rounds; ++round) {
      std::ranges::generate(names_, std::ref(random_));
      co_await put(deadline);
      // Had the server gone on reading after a timeout, it would now hold pages that `put` wiped.
      co_await get(patience);
      co_await put(patience);
      if (!co_await get(deadline)) co_await get(patience);
    }
    fmt::print("{} calls, {} timed out; {} pages verified, {} missing\n", calls_, timeouts_, verified_, missing_);
    if (!given_.show_rails) co_return;
    const cofab::session server = client_.peers().at(0);
    for (const cofab::rail_status& rail : server.rails())
      fmt::print("the path to {} failed {} times {}\n", rail.peer_address, rail.failures, rail.reason);
    fmt::print("the session moved {} times\n", server.stats().failovers);
  }

 private:
  using limit = std::chrono::duration<double, std::milli>;
  static constexpr auto patience = 30s;

  asio::awaitable<void> put(limit deadline) {
    const rpc::call_options lent = on_replica_of(names_, scatter());
    for (std::size_t index = 0; index < names_.size(); ++index) std::ranges::fill(words(index), names_[index]);
    in_time(co_await client_.async_try_call(put_pages, names_, lent, cofab::within(deadline)), deadline);
    wipe();
  }

  /// Returns whether it was in time.
  asio::awaitable<bool> get(limit deadline) {
    const rpc::call_options lent = on_replica_of(names_, scatter());
    const rpc::result<hits> found = co_await client_.async_try_call(get_pages, names_, lent, cofab::within(deadline));
    for (std::size_t index = 0, count = in_time(found, deadline) ? names_.size() : 0; index < count; ++index) {
      const bool hit = found.value().at(index) != 0;
      require_filled(words(index), hit ? names_[index] : 0, "a page came back with the wrong contents");
      ++(hit ? verified_ : missing_);
    }
    wipe();
    if (found) co_return true;
    co_await ping();  // Its reply comes behind anything that the server was still writing.
    require_filled(all_words(), 0, "a page was written after its call had timed out");
    co_return false;
  }

  asio::awaitable<hits> ping() {
    return client_.async_call(get_pages, keys(), on_replica_of(names_), cofab::within(patience));
  }

  /// Throws any other failure.
  bool in_time(const rpc::outcome& ended, limit deadline) {
    ++calls_;
    if (!ended && (ended.code() != cofab::errc::timed_out || deadline == patience))
      std::rethrow_exception(ended.exception());
    timeouts_ += ended ? 0 : 1;
    return static_cast<bool>(ended);
  }

  /// Gives each key a new place in the pool.
  rpc::loan scatter() {
    offsets_.resize(pool_.size() / page_size);
    for (std::size_t index = 0; index < offsets_.size(); ++index) offsets_[index] = index * page_size;
    std::ranges::shuffle(offsets_, random_);
    offsets_.resize(names_.size());
    rpc::loan lent;
    lent.add_pages(pool_, offsets_, page_size);
    return lent;
  }

  [[nodiscard]] std::span<key> all_words() const {
    return {reinterpret_cast<key*>(pool_.bytes().data()), pool_.size() / sizeof(key)};
  }
  [[nodiscard]] std::span<key> words(std::size_t index) const {
    return all_words().subspan(offsets_[index] / sizeof(key), page_size / sizeof(key));
  }
  void wipe() const { std::ranges::fill(all_words(), 0); }

  static void require_filled(std::span<const key> memory, key expected, const char* complaint) {
    if (std::ranges::any_of(memory, [expected](key word) { return word != expected; })) {
      throw std::runtime_error(complaint);
    }
  }

  settings given_;
  rpc::channel client_;
  cofab::region pool_;
  keys names_;
  std::vector<std::size_t> offsets_;
  std::mt19937_64 random_{std::random_device()()};
  std::size_t calls_ = 0;
  std::size_t timeouts_ = 0;
  std::size_t verified_ = 0;
  std::size_t missing_ = 0;
};

}  // namespace pages
