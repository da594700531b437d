// Serves the statistics of a runtime or a group, and those of its RPC servers and callers, to Prometheus. A program
// that includes this links prometheus-cpp-pull itself.
#pragma once

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <future>
#include <limits>
#include <mutex>
#include <sstream>
#include <thread>

#include <cofab/cofab.hpp>

namespace cofab {

/// Answers at /metrics from a thread of its own, which asks the runtimes' threads for the figures. It keeps what it
/// watches alive, so destroy it on the thread of any server or caller that it watches, or once that has stopped
/// running.
class prometheus_exporter {
 public:
  /// `address` is "host:port". Throws if it cannot listen there.
  prometheus_exporter(const runtime& on, const std::string& address) : prometheus_exporter(address) { add_runtime(on); }
  /// Gives the sums over the group's threads.
  prometheus_exporter(const runtime_group& on, const std::string& address) : prometheus_exporter(address) {
    for (std::size_t index = 0; index < on.size(); ++index) add_runtime(on[index]);
  }
  prometheus_exporter(const prometheus_exporter&) = delete;
  prometheus_exporter& operator=(const prometheus_exporter&) = delete;

  // The HTTP server sleeps for 2 s at a time, and hears that it is to stop only when a client wakes it.
  ~prometheus_exporter() {
    collector_->closing = true;
    try {
      const std::jthread waker([door = listening_](const std::stop_token& stopped) {
        while (!stopped.stop_requested()) knock(door);
      });
      exposer_.reset();
    } catch (const std::system_error&) {  // Without a thread, it only takes longer.
    }
  }

  /// Adds its methods' figures, with `name` as their label "service". It replaces one of its kind that had that name.
  void watch(const std::string& name, const rpc::server& server) { add(servers_, name, server, server.get_executor()); }
  /// As above, with the sums over a group's servers.
  void watch(const std::string& name, const rpc::server_group& servers) {
    add(servers_, name, servers, servers[0].get_executor());
  }
  /// As above, for a client or a channel.
  void watch(const std::string& name, const rpc::caller& caller) { add(callers_, name, caller, caller.get_executor()); }

  /// The port that was really bound.
  [[nodiscard]] int port() const { return listening_.port(); }

 private:
  using kind = prometheus::MetricType;
  using labels = std::vector<prometheus::ClientMetric::Label>;
  using tcp = asio::ip::tcp;

  /// Only `loop` touches what `read` holds.
  template <class Stats>
  struct source {
    runtime::executor_type loop;
    std::weak_ptr<std::function<Stats()>> read;
  };
  template <class Stats>
  using readers = std::map<std::string, std::shared_ptr<std::function<Stats()>>>;

  template <class Stats>
  using by_name = std::map<std::string, source<Stats>>;
  using caller_stats = std::vector<rpc::method_stats>;
  using sources = std::tuple<by_name<runtime_stats>, by_name<rpc::server_stats>, by_name<caller_stats>>;

  class report {
   public:
    void add_runtimes(std::span<const runtime_stats> each) { add_listed(runtime_group::sum(each), {}); }
    void add_server(const std::string& name, const rpc::server_stats& now) {
      add_listed(now, {{"service", name}});
      for (const rpc::method_stats& method : now.methods) add_method("rpc_server_", name, method);
    }
    void add_caller(const std::string& name, const caller_stats& methods) {
      for (const rpc::method_stats& method : methods) add_method("rpc_client_", name, method);
    }

    std::vector<prometheus::MetricFamily> families;

   private:
    void add_listed(const auto& now, const labels& own) {
      for (const auto& row : detail::statistics_of(now)) {
        if (row.kind == detail::statistic_kind::counter) {
          counter(row.metric, row.meaning, now.*row.field, own);
        } else {
          sample(row.metric, row.meaning, kind::Gauge, own).gauge.value = static_cast<double>(now.*row.field);
        }
      }
    }

    void add_method(const std::string& prefix, const std::string& service, const rpc::method_stats& method) {
      using seconds = std::chrono::duration<double>;
      const labels own{{"service", service}, {"method", method.name}};
      counter(prefix + "calls", "Calls that have ended", method.calls, own);
      counter(prefix + "errors", "Calls that did not succeed", method.errors, own);
      auto& latency = sample(prefix + "latency_seconds", "How long calls took", kind::Histogram, own).histogram;
      latency.sample_sum = seconds(method.total_latency).count();
      for (std::size_t index = 0; index < method.latency.size(); ++index) {
        latency.sample_count += method.latency[index];
        latency.bucket.push_back({latency.sample_count, seconds(rpc::method_stats::bucket_limit(index)).count()});
      }
      latency.bucket.back().upper_bound = std::numeric_limits<double>::infinity();
    }

    void counter(const std::string& name, const char* help, std::uint64_t value, const labels& own) {
      sample(name + "_total", help, kind::Counter, own).counter.value = static_cast<double>(value);
    }

    prometheus::ClientMetric& sample(const std::string& name, const char* help, kind type, const labels& own) {
      auto family = std::ranges::find(families, "cofab_" + name, &prometheus::MetricFamily::name);
      if (family == families.end()) family = families.insert(family, {"cofab_" + name, help, type, {}});
      family->metric.emplace_back().label = own;
      return family->metric.back();
    }
  };

  class collector final : public prometheus::Collectable {
   public:
    /// Gives nothing unless every loop answers, since a sum that lacked a part would look like a counter's reset.
    std::vector<prometheus::MetricFamily> Collect() const override try {
      std::unique_lock lock(mutex);
      const auto [runtimes, servers, callers] = watched;
      lock.unlock();
      const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(2);
      report made;
      std::vector<runtime_stats> each;
      each.reserve(runtimes.size());
      for (const auto& [name, next] : runtimes) each.push_back(ask(next, limit).value());
      made.add_runtimes(each);
      for (const auto& [name, next] : servers) made.add_server(name, ask(next, limit).value());
      for (const auto& [name, next] : callers) made.add_caller(name, ask(next, limit).value());
      return made.families;
    } catch (const std::exception&) {
      return {};
    }

    mutable std::mutex mutex;
    sources watched;
    std::atomic<bool> closing = false;

   private:
    template <class Stats>
    std::optional<Stats> ask(const source<Stats>& of, std::chrono::steady_clock::time_point limit) const {
      std::packaged_task gather([read = of.read] { return (*std::shared_ptr(read))(); });
      std::future<Stats> asked = gather.get_future();
      asio::post(of.loop, [task = std::move(gather)]() mutable { task(); });
      // A loop does not answer while it is waiting for this thread to end.
      while (asked.wait_for(std::chrono::milliseconds(5)) != std::future_status::ready) {
        if (closing || std::chrono::steady_clock::now() >= limit) return std::nullopt;
      }
      return asked.get();
    }
  };

  explicit prometheus_exporter(const std::string& address) : listening_(resolve(address)) {
    exposer_.emplace((std::ostringstream() << listening_).str(), 1);
    exposer_->RegisterCollectable(collector_);
    listening_.port(static_cast<std::uint16_t>(exposer_->GetListeningPorts().at(0)));
  }

  /// IPv4 first, as for a runtime's listeners. A bare port means every interface.
  static tcp::endpoint resolve(const std::string& address) {
    const std::size_t colon = address.rfind(':');
    std::string host = colon == std::string::npos ? "0.0.0.0" : address.substr(0, colon);
    std::erase_if(host, [](char next) { return next == '[' || next == ']'; });
    asio::io_context io;
    const auto found = tcp::resolver(io).resolve(host, address.substr(colon + 1));
    const auto plain =
        std::find_if(found.begin(), found.end(), [](const auto& next) { return next.endpoint().address().is_v4(); });
    return (plain == found.end() ? found.begin() : plain)->endpoint();
  }

  static void knock(const tcp::endpoint& door) noexcept {
    constexpr std::chrono::milliseconds interval{5};
    std::this_thread::sleep_for(interval);
    try {
      asio::io_context io;
      tcp::socket caller(io);
      caller.async_connect(door, asio::detached);
      io.run_for(interval);
    } catch (const std::exception&) {  // It is out of descriptors, and then the stop only takes longer.
    }
  }

  void add_runtime(const runtime& on) { add(runtimes_, std::to_string(runtimes_.size()), on, on.get_executor()); }

  template <class Stats, class Watched>
  void add(readers<Stats>& kept, const std::string& name, const Watched& watched, runtime::executor_type loop) {
    const std::scoped_lock lock(collector_->mutex);
    kept[name] = std::make_shared<std::function<Stats()>>([watched] { return watched.stats(); });
    std::get<by_name<Stats>>(collector_->watched).insert_or_assign(name, source<Stats>{loop, kept[name]});
  }

  readers<runtime_stats> runtimes_;
  readers<rpc::server_stats> servers_;
  readers<caller_stats> callers_;
  std::shared_ptr<collector> collector_ = std::make_shared<collector>();
  tcp::endpoint listening_;
  std::optional<prometheus::Exposer> exposer_;
};

}  // namespace cofab
