// A cache of 4 KiB pages under 64-bit keys, as an LLM's KV cache uses one. A call puts or gets thousands of pages that
// are scattered over the client's memory, and the client reuses them the moment the call ends, even by a timeout.
//
//   export COFAB_SECRET=...  (for both; or serve with --public)
//   page_store serve --listen 127.0.0.1:7471 --metrics 127.0.0.1:9471
//   page_store exercise 127.0.0.1:7471 --pages 4096 --deadline-ms 5
#include "service.hpp"

#ifdef WITH_PROMETHEUS
#include <cofab/prometheus.hpp>
#endif

#include <CLI/CLI.hpp>

#include <list>
#include <map>
#include <random>

namespace {

namespace rpc = cofab::rpc;
using namespace std::chrono_literals;

constexpr std::size_t page_size = 4096;
constexpr std::size_t max_handlers = 4;

using key = std::uint64_t;
using keys = std::vector<key>;
/// For each key asked for, 1 if its page was there.
using hits = std::vector<std::uint8_t>;

constexpr rpc::method<keys> put_pages("put", rpc::repeat::safe);
constexpr rpc::method<keys, hits> get_pages("get", rpc::repeat::safe);

class store {
 public:
  store(const cofab::runtime& runtime, std::size_t capacity)
      : pages_(runtime, page_size, capacity), max_per_call_(capacity / max_handlers) {}

  /// Reads into fresh pages, and names them only once all have arrived: a put that is cut short stores nothing.
  asio::awaitable<void> put(rpc::call call, keys names) {
    check(call, names);
    std::vector<rpc::transfer> fresh;
    while (fresh.size() < names.size()) fresh.emplace_back(take_page(), fresh.size());
    co_await call.async_read_batch(fresh);
    for (std::size_t index = 0; index < names.size(); ++index) {
      erase(names[index]);
      by_key_[names[index]] = by_age_.emplace(by_age_.end(), names[index], std::move(fresh[index].local));
    }
  }

  asio::awaitable<hits> get(rpc::call call, keys names) {
    check(call, names);
    hits found(names.size());
    std::vector<rpc::transfer> batch;
    for (std::size_t index = 0; index < names.size(); ++index) {
      const auto stored = by_key_.find(names[index]);
      if (stored == by_key_.end()) continue;
      found[index] = 1;
      by_age_.splice(by_age_.end(), by_age_, stored->second);
      batch.emplace_back(stored->second->second, index);
    }
    co_await call.async_write_batch(std::move(batch));
    co_return found;
  }

 private:
  /// A page goes back to the pool when its last handle does, so one that is evicted is not reused under a get.
  using age_list = std::list<std::pair<key, cofab::region>>;

  void check(const rpc::call& call, const keys& names) const {
    if (names.size() > max_per_call_) {
      throw rpc::status(std::errc::value_too_large,
                        fmt::format("{} pages in one call, and this store takes {}", names.size(), max_per_call_));
    }
    if (call.pieces() != names.size())
      throw rpc::status(std::errc::invalid_argument, "a call lends one page for each key");
    for (std::size_t index = 0; index < names.size(); ++index) {
      if (call.piece_size(index) != page_size) throw rpc::status(std::errc::invalid_argument, "a page is 4096 bytes");
    }
  }

  // Running calls cannot hold every page between them, so evicting always frees one in the end.
  cofab::region take_page() {
    while (pages_.available() == 0) erase(by_age_.front().first);
    return pages_.try_acquire();
  }

  void erase(key name) {
    if (const auto stored = by_key_.extract(name)) by_age_.erase(stored.mapped());
  }

  cofab::pool pages_;
  std::size_t max_per_call_;
  age_list by_age_;
  std::map<key, age_list::iterator> by_key_;
};

struct settings {
  std::string address = "127.0.0.1:7471";
  std::string metrics = "127.0.0.1:9471";
  std::size_t capacity = 65536;
  std::size_t pages = 4096;
  unsigned rounds = 20;
  double deadline_ms = 10;
  bool show_rails = false;
};

asio::awaitable<void> serve(cofab::runtime runtime, settings given) {
  const auto pages = std::make_shared<store>(runtime, given.capacity);
  const rpc::server server(runtime, {.max_handlers = max_handlers});
  server.add(put_pages, [pages](rpc::call call, keys names) { return pages->put(std::move(call), std::move(names)); });
  server.add(get_pages, [pages](rpc::call call, keys names) { return pages->get(std::move(call), std::move(names)); });
#ifdef WITH_PROMETHEUS
  cofab::prometheus_exporter metrics(runtime, given.metrics);
  metrics.watch("pages", server);
  std::cout << "metrics on port " << metrics.port() << '\n';
#endif
  co_await service::serve(runtime, server, given.address);
}

/// A client that checks every page it gets, and that nothing touches its pages after a call has ended.
class exercise {
 public:
  exercise(const cofab::runtime& runtime, settings given)
      : given_(std::move(given)),
        client_(service::dial(runtime, given_.address)),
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
    const rpc::loan lent = scatter();
    for (std::size_t index = 0; index < names_.size(); ++index) std::ranges::fill(words(index), names_[index]);
    in_time(co_await client_.async_try_call(put_pages, names_, lent, cofab::within(deadline)), deadline);
    wipe();
  }

  /// Returns whether it was in time.
  asio::awaitable<bool> get(limit deadline) {
    const rpc::loan lent = scatter();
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

  asio::awaitable<hits> ping() { return client_.async_call(get_pages, keys(), cofab::within(patience)); }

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

asio::awaitable<void> run_exercise(cofab::runtime runtime, settings given) {
  exercise client(runtime, std::move(given));
  co_await client.run();
}

}  // namespace

int main(int argc, char** argv) try {
  settings given;
  CLI::App app("A cache of 4 KiB pages, and a client that checks it");
  app.require_subcommand(1);
  app.option_defaults()->always_capture_default();
  CLI::App& serving = *app.add_subcommand("serve", "Serve until SIGTERM");
  serving.add_option("--listen", given.address, "HOST:PORT");
  serving.add_option("--capacity", given.capacity, "Pages to keep; one call takes a quarter of them at most")
      ->check(CLI::Range(max_handlers, std::size_t{1} << 28U));
#ifdef WITH_PROMETHEUS
  // A bare port would mean every interface.
  serving.add_option("--metrics", given.metrics, "HOST:PORT for /metrics")->check([](const std::string& address) {
    return address.find(':') == std::string::npos ? "give a host and a port" : "";
  });
#endif
  service::admission admitted(serving);  // NOLINT(misc-const-correctness): the parser writes to it
  CLI::App& exercising = *app.add_subcommand("exercise", "Put and get pages under deadlines, and check them");
  exercising.add_option("server", given.address, "HOST:PORT")->required();
  exercising.add_option("--pages", given.pages, "Pages a call")
      ->check(CLI::Range(std::size_t{1}, rpc::loan::max_pieces));
  exercising.add_option("--rounds", given.rounds, "Each is two puts and two gets, and a third if the last times out")
      ->check(CLI::PositiveNumber);
  exercising.add_option("--deadline-ms", given.deadline_ms, "For one put and one get of each round")
      ->check(CLI::Range(0.0, 20000.0));
  exercising.add_flag("--rails", given.show_rails, "Say at the end what became of each path");
  CLI11_PARSE(app, argc, argv);

  asio::io_context io{1};
  const cofab::runtime runtime{io, admitted.options()};
  service::run(io, serving ? serve(runtime, given) : run_exercise(runtime, given));
} catch (const std::exception& failure) {
  std::cerr << "page_store: " << failure.what() << '\n';
  return 1;
}
