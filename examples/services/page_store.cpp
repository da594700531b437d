// A cache of 4 KiB pages under 64-bit keys, as an LLM's KV cache uses one. A call puts or gets thousands of pages that
// are scattered over the client's memory, and the client reuses them the moment the call ends, even by a timeout.
// Clients shard their pages over the replicas, and a replica shards them again, so that its threads seldom meet.
//
//   export COFAB_SECRET=...  (for both; or serve with --public)
//   page_store serve --listen 127.0.0.1:7471 --metrics 127.0.0.1:9471
//   page_store serve --listen 127.0.0.1:7472 --metrics 127.0.0.1:9472
//   page_store exercise 127.0.0.1:7471 127.0.0.1:7472 --pages 4096 --deadline-ms 5
#include "page_exercise.hpp"
#include "service.hpp"

#ifdef WITH_PROMETHEUS
#include <cofab/prometheus.hpp>
#endif

#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>

namespace {

using namespace pages;

/// Some of the pages, by age. One goes back to the pool when its last handle does, so it is not reused under a get.
class shard {
 public:
  /// Null if it is not here.
  cofab::region find(key name) {
    const std::scoped_lock lock(mutex_);
    const auto stored = by_key_.find(name);
    if (stored == by_key_.end()) return {};
    by_age_.splice(by_age_.end(), by_age_, stored->second);
    return stored->second->second;
  }

  void keep(key name, cofab::region page) {
    const std::scoped_lock lock(mutex_);
    erase(name);
    by_key_[name] = by_age_.emplace(by_age_.end(), name, std::move(page));
  }

  /// Returns whether it had a page.
  bool evict() {
    const std::scoped_lock lock(mutex_);
    if (by_age_.empty()) return false;
    erase(by_age_.front().first);
    return true;
  }

 private:
  using age_list = std::list<std::pair<key, cofab::region>>;

  void erase(key name) {
    if (const auto stored = by_key_.extract(name)) by_age_.erase(stored.mapped());
  }

  std::mutex mutex_;
  age_list by_age_;
  std::unordered_map<key, age_list::iterator> by_key_;
};

class store {
 public:
  store(const cofab::runtime& runtime, std::size_t capacity, std::size_t calls)
      : pages_(runtime, page_size, capacity), max_per_call_(capacity / calls), shards_(1 + (max_per_call_ / 128)) {}

  /// Reads into fresh pages, and names them only once all have arrived: a put that is cut short stores nothing.
  asio::awaitable<void> put(rpc::call call, keys names) {
    check(call, names);
    std::vector<rpc::transfer> fresh;
    for (const key name : names) fresh.emplace_back(take_page(name), fresh.size());
    co_await call.async_read_batch(fresh);
    for (rpc::transfer& next : fresh) shard_of(names[next.piece]).keep(names[next.piece], std::move(next.local));
  }

  asio::awaitable<hits> get(rpc::call call, keys names) {
    check(call, names);
    hits found(names.size());
    std::vector<rpc::transfer> batch;
    for (std::size_t index = 0; index < names.size(); ++index) {
      cofab::region page = shard_of(names[index]).find(names[index]);
      found[index] = page ? 1 : 0;
      if (page) batch.emplace_back(std::move(page), index);
    }
    co_await call.async_write_batch(std::move(batch));
    co_return found;
  }

 private:
  shard& shard_of(key name) { return shards_[name % shards_.size()]; }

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

  // The calls of all the threads cannot hold every page between them, so evicting frees one in the end.
  cofab::region take_page(key name) {
    for (std::size_t empty = 0; empty <= shards_.size(); empty += shard_of(name + empty).evict() ? 0 : 1) {
      if (cofab::region page = pages_.try_acquire()) return page;
    }
    throw rpc::status(std::errc::no_buffer_space, "every page is in use");
  }

  cofab::pool pages_;
  std::size_t max_per_call_;
  std::vector<shard> shards_;  // Each large enough that its oldest page is an old one.
};

struct settings {
  std::string address = "127.0.0.1:7471";
  std::string metrics = "127.0.0.1:9471";
  std::size_t capacity = 65536;
  std::size_t calls = 4;
  std::size_t threads = std::clamp<std::size_t>(std::thread::hardware_concurrency(), 1, calls);
  cofab::listen_options listening;
};

void serve(const cofab::options& options, const settings& given) {
  if (given.calls > given.capacity) throw std::runtime_error("--calls is more than --capacity");
  cofab::runtime_group group(given.threads, options);
  const auto kept = std::make_shared<store>(group[0], given.capacity, given.calls);
  const rpc::server_group servers(group, {.max_handlers = given.calls});
  servers.add(put_pages, [kept](rpc::call call, keys names) { return kept->put(std::move(call), std::move(names)); });
  servers.add(get_pages, [kept](rpc::call call, keys names) { return kept->get(std::move(call), std::move(names)); });
#ifdef WITH_PROMETHEUS
  cofab::prometheus_exporter metrics(group, given.metrics);
  metrics.watch("pages", servers);
  std::cout << "metrics on port " << metrics.port() << '\n';
#endif
  const std::string address = servers.serve(given.address, given.listening);
  std::cout << "listening on " << address << '\n' << std::flush;
  std::cout << (servers.run(5s) ? "drained\n" : "stopped, cutting off the clients that were left\n");
}

/// Without `plan`, it only asks for no pages, which takes a handler's place as any call does.
asio::awaitable<void> call(cofab::runtime runtime, std::vector<std::string> addresses,
                           std::optional<exercise::settings> plan) {
  const rpc::channel replicas(runtime, addresses, {.max_wait = 2s});
  if (plan) {
    exercise client(runtime, replicas, *plan);
    co_await client.run();
  } else {
    co_await replicas.async_call(get_pages, keys(), cofab::within(3s));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("A cache of 4 KiB pages, and a client that checks it");
  app.require_subcommand(1);
  app.option_defaults()->always_capture_default();

  settings given;
  CLI::App& serving = *app.add_subcommand("serve", "Serve until SIGTERM");
  serving.add_option("--listen", given.address, "HOST:PORT");
  serving.add_flag("--reuse-port", given.listening.reuse_port, "Share the port with the process before or after");
  serving.add_option("--capacity", given.capacity, "Pages to keep")->check(CLI::Range(1, 1 << 28));
  serving.add_option("--calls", given.calls, "Calls at once; each takes at most its share of the capacity")
      ->check(CLI::Range(1, 1 << 16));
  serving.add_option("--threads", given.threads, "One for each CPU that it may use")->check(CLI::Range(1, 1024));
#ifdef WITH_PROMETHEUS
  // A bare port would mean every interface.
  serving.add_option("--metrics", given.metrics, "HOST:PORT for /metrics")->check([](const std::string& address) {
    return address.find(':') == std::string::npos ? "give a host and a port" : "";
  });
#endif
  service::admission admitted(serving);  // NOLINT(misc-const-correctness): the parser writes to it

  std::vector<std::string> addresses;
  exercise::settings plan;
  CLI::App& exercising = *app.add_subcommand("exercise", "Put and get pages under deadlines, and check them");
  exercising.add_option("servers", addresses, "HOST:PORT of each replica, or a name for them all")->required();
  exercising.add_option("--pages", plan.pages, "Pages a call")
      ->check(CLI::Range(std::size_t{1}, rpc::loan::max_pieces));
  exercising.add_option("--rounds", plan.rounds, "Each is two puts and two gets, and a third if the last times out")
      ->check(CLI::PositiveNumber);
  exercising.add_option("--deadline-ms", plan.deadline_ms, "For one put and one get of each round")
      ->check(CLI::Range(0.0, 20000.0));
  exercising.add_flag("--rails", plan.show_rails, "Say at the end what became of each path");
  app.add_subcommand("check", "Succeed if a server answers a call")
      ->add_option("server", addresses, "HOST:PORT")
      ->required();
  CLI11_PARSE(app, argc, argv);

  if (serving) {
    serve(admitted.options(), given);
  } else {
    asio::io_context io{1};
    service::run(io, call(cofab::runtime(io), addresses, exercising ? std::optional(plan) : std::nullopt));
  }
} catch (const std::exception& failure) {
  std::cerr << "page_store: " << failure.what() << '\n';
  return 1;
}
