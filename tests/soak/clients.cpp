// Clients of page_store that check every byte. Five times a second it prints what has happened since the last time, as
// a line of JSON that maps each kind of event to its count. It ends at SIGTERM.
#include <nlohmann/json.hpp>

#include <deque>
#include <random>

#include "pages.hpp"
#include "service.hpp"

namespace {

using namespace pages;
using std::chrono::microseconds;

constexpr std::size_t most_pages = 32;
constexpr std::size_t slots = 2 * most_pages;
constexpr std::size_t batches = 512;  // More than the replicas hold, so they evict.
constexpr key canary = 0xdead'beef'dead'beef;
constexpr auto patience = 30s;
constexpr auto longest_overrun = 5s;

struct plan {
  std::vector<std::string> addresses;
  unsigned clients = 8;
  unsigned pause_us = 0;
};

using counts = std::map<std::string, std::uint64_t>;

/// Pages that one call at a time may borrow some of. All the others hold the canary.
class arena {
 public:
  explicit arena(const cofab::runtime& on) : memory_(on.allocate(slots * page_size, cofab::access::remote_read_write)) {
    for (std::size_t slot = 0; slot < slots; ++slot) offsets_.push_back(slot * page_size);
    wipe();
  }

  rpc::loan lend(std::size_t count, std::mt19937_64& random) {
    std::ranges::shuffle(offsets_, random);
    rpc::loan lent;
    lent.add_pages(memory_, std::span(offsets_).first(count), page_size);
    return lent;
  }

  void fill(std::size_t piece, key name) const {
    for (key& word : page(piece)) word = name = next_word(name);
  }
  [[nodiscard]] bool holds(std::size_t piece, key name) const {
    return std::ranges::all_of(page(piece), [&name](key word) { return word == (name = next_word(name)); });
  }
  [[nodiscard]] bool is_untouched(std::size_t piece) const {
    return std::ranges::all_of(page(piece), [](key word) { return word == canary; });
  }
  [[nodiscard]] bool is_untouched_from(std::size_t piece) const {
    while (piece < slots && is_untouched(piece)) ++piece;
    return piece == slots;
  }
  void wipe() const {
    for (std::size_t piece = 0; piece < slots; ++piece) std::ranges::fill(page(piece), canary);
  }

 private:
  static key next_word(key last) { return (last * 6364136223846793005U) + 1442695040888963407U; }
  [[nodiscard]] std::span<key> page(std::size_t piece) const {
    return {reinterpret_cast<key*>(&memory_.bytes()[offsets_[piece]]), page_size / sizeof(key)};
  }

  cofab::region memory_;
  std::vector<std::size_t> offsets_;
};

/// Its arenas take turns, so a write that comes late is likely to meet a canary, however late it is.
class client {
 public:
  client(const cofab::runtime& on, const plan& given, counts& events) : on_(on), given_(given), events_(events) {
    while (arenas_.size() < 4) arenas_.emplace_back(on);
  }

  asio::awaitable<void> run(const bool& stopping) {
    std::size_t turn = 0;
    while (!stopping) {
      if (!replicas_ || one_in(200)) replicas_ = rpc::channel(on_, given_.addresses);
      arena& pages = arenas_[turn++ % arenas_.size()];
      check_canaries(pages);
      co_await call(pages);
      pages.wipe();
      co_await on_.async_sleep(microseconds(random_() % ((2 * given_.pause_us) + 1)));
    }
    for (const arena& pages : arenas_) check_canaries(pages);
    replicas_ = {};
  }

  void check_for_hang() {
    if (on_.now() - longest_overrun > due_) ++events_["hang"];
  }

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }

  void check_canaries(const arena& pages) {
    if (!pages.is_untouched_from(0)) ++events_["late write"];
  }

  asio::awaitable<void> call(arena& pages) {
    keys names(1 + (random_() % most_pages));
    std::iota(names.begin(), names.end(), random_() % batches * most_pages);
    rpc::call_options options = on_replica_of(names, pages.lend(names.size(), random_));
    if (one_in(8)) options.key.reset();
    const bool hasty = one_in(4);
    const bool repeats = one_in(2);
    const auto repeat = repeats ? rpc::repeat::safe : rpc::repeat::never;
    due_ = on_.now() + (hasty ? microseconds(50U << (random_() % 10)) : patience);

    rpc::outcome ended;
    if (one_in(3)) {
      for (std::size_t piece = 0; piece < names.size(); ++piece) pages.fill(piece, names[piece]);
      const rpc::method<keys> put(put_pages.name, repeat);
      ended = co_await replicas_.async_try_call(put, names, options, cofab::within(due_));
    } else {
      const rpc::method<keys, hits> get(get_pages.name, repeat);
      const rpc::result<hits> found = co_await replicas_.async_try_call(get, names, options, cofab::within(due_));
      if (found) check_pages(pages, names, *found, repeats);
      ended = found;
    }
    due_ = std::chrono::steady_clock::time_point::max();
    if (!pages.is_untouched_from(names.size())) ++events_["late write"];
    ++events_[event_of(ended, hasty, repeats)];
  }

  // An attempt that was lost with its server may have written to a page that the next server lacks.
  void check_pages(const arena& pages, const keys& names, const hits& found, bool repeats) {
    for (std::size_t piece = 0; piece < names.size(); ++piece) {
      if (found.at(piece) != 0) {
        ++events_[pages.holds(piece, names[piece]) ? "pages verified" : "wrong bytes"];
      } else {
        ++events_[repeats || pages.is_untouched(piece) ? "pages missing" : "wrong bytes"];
      }
    }
  }

  static std::string event_of(const rpc::outcome& ended, bool hasty, bool repeats) {
    if (ended) return "calls answered";
    if (hasty && ended.code() == cofab::errc::timed_out) return "short deadline passed";
    if (!repeats && ended.code() == cofab::errc::peer_lost) return "lost with its server";
    return "failed: " + ended.message();
  }

  cofab::runtime on_;
  const plan& given_;
  counts& events_;
  std::vector<arena> arenas_;
  rpc::channel replicas_;
  std::chrono::steady_clock::time_point due_ = std::chrono::steady_clock::time_point::max();
  std::mt19937_64 random_{std::random_device()()};
};

}  // namespace

int main(int argc, char** argv) try {
  plan given;
  CLI::App app("Clients of page_store that check every byte");
  app.add_option("servers", given.addresses, "HOST:PORT")->required();
  app.add_option("--clients", given.clients, "Each has its own sessions, and makes one call at a time");
  app.add_option("--pause-us", given.pause_us, "Between a client's calls, on average");
  CLI11_PARSE(app, argc, argv);

  counts events;
  std::deque<client> clients;
  bool stopping = false;
  asio::io_context io{1};
  const cofab::runtime runtime(io);
  asio::signal_set signals(io, SIGTERM);
  signals.async_wait([&stopping](std::error_code, int) { stopping = true; });
  while (clients.size() < given.clients) {
    asio::co_spawn(io, clients.emplace_back(runtime, given, events).run(stopping),
                   [](const std::exception_ptr& failure) {
                     if (failure) std::rethrow_exception(failure);
                   });
  }
  while (!io.stopped()) {
    io.run_for(200ms);
    for (client& next : clients) next.check_for_hang();
    std::cout << nlohmann::json(std::exchange(events, {})) << '\n' << std::flush;
  }
} catch (const std::exception& failure) {
  std::cerr << "soak_clients: " << failure.what() << '\n';
  return 1;
}
