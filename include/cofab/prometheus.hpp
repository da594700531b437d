// Serves a runtime's statistics, and those of its RPC servers and callers, to Prometheus. A program that includes this
// links prometheus-cpp-pull itself.
#pragma once

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <future>
#include <limits>

#include <cofab/rpc.hpp>

namespace cofab {

/// Answers at /metrics from a thread of its own, which asks the runtime's for the figures. It stays on the runtime's
/// thread, and keeps what it watches alive.
class prometheus_exporter {
 public:
  /// `address` is "host:port". Throws what prometheus-cpp does if it cannot listen there.
  prometheus_exporter(const runtime& on, const std::string& address)
      : watched_(std::make_shared<sources>(sources{on, {}, {}})),
        collector_(std::make_shared<collector>(watched_)),
        exposer_(address, 1) {
    exposer_.RegisterCollectable(collector_);
  }

  /// Adds its methods' figures, with `name` as their label "service". It replaces one of its kind that had that name.
  void watch(std::string name, const rpc::server& server) {
    watched_->servers.insert_or_assign(std::move(name), server);
  }
  void watch(std::string name, const rpc::caller& caller) {
    watched_->callers.insert_or_assign(std::move(name), caller);
  }

  [[nodiscard]] int port() const { return exposer_.GetListeningPorts().at(0); }

 private:
  using kind = prometheus::MetricType;
  using labels = std::vector<prometheus::ClientMetric::Label>;

  struct sources {
    runtime fabric;
    std::map<std::string, rpc::server> servers;
    std::map<std::string, rpc::caller> callers;
  };

  class report {
   public:
    explicit report(const sources& from) {
      add_listed(from.fabric.stats(), {});
      for (const auto& [name, server] : from.servers) {
        const rpc::server_stats now = server.stats();
        add_listed(now, {{"service", name}});
        for (const rpc::method_stats& method : now.methods) add_method("rpc_server_", name, method);
      }
      for (const auto& [name, caller] : from.callers) {
        for (const rpc::method_stats& method : caller.stats()) add_method("rpc_client_", name, method);
      }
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
    explicit collector(const std::shared_ptr<sources>& from) : from_(from), loop_(from->fabric.get_executor()) {}

    std::vector<prometheus::MetricFamily> Collect() const override {
      using families = std::vector<prometheus::MetricFamily>;
      std::packaged_task gather([from = from_] { return from.expired() ? families() : report(*from.lock()).families; });
      std::future<families> asked = gather.get_future();
      asio::post(loop_, [task = std::move(gather)]() mutable { task(); });
      // The loop does not answer while it is waiting for this thread to end.
      return asked.wait_for(std::chrono::seconds(2)) == std::future_status::ready ? asked.get() : families();
    }

   private:
    std::weak_ptr<sources> from_;
    runtime::executor_type loop_;
  };

  std::shared_ptr<sources> watched_;
  std::shared_ptr<collector> collector_;
  prometheus::Exposer exposer_;
};

}  // namespace cofab
