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
      add_runtime(from.fabric.stats());
      for (const auto& [name, server] : from.servers) {
        const rpc::server_stats now = server.stats();
        const labels own{{"service", name}};
        gauge("rpc_server_handlers", "Handlers running", now.handlers, own);
        gauge("rpc_server_waiting", "Calls that have arrived and not started", now.waiting, own);
        gauge("rpc_server_memory_bytes", "Memory counted against max_memory", now.memory, own);
        counter("rpc_server_expired", "Calls not started since their time was up", now.expired, own);
        for (const rpc::method_stats& method : now.methods) add_method("rpc_server_", name, method);
      }
      for (const auto& [name, caller] : from.callers) {
        for (const rpc::method_stats& method : caller.stats()) add_method("rpc_client_", name, method);
      }
    }

    std::vector<prometheus::MetricFamily> families;

   private:
    void add_runtime(const runtime_stats& now) {
      counter("messages_sent", "Messages sent", now.messages_sent);
      counter("messages_received", "Messages received", now.messages_received);
      counter("sent_bytes", "Bytes sent in messages", now.bytes_sent);
      counter("received_bytes", "Bytes received in messages", now.bytes_received);
      counter("written_bytes", "Bytes written into peers' memory", now.bytes_written);
      counter("read_bytes", "Bytes read from peers' memory", now.bytes_read);
      counter("frames_sent", "Frames sent", now.frames_sent);
      counter("refused_posts", "Posts that the provider had no room for", now.refused_posts);
      counter("credit_stalls", "Times that sending waited for the peer", now.credit_stalls);
      counter("errors", "Operations that failed", now.errors);
      counter("sleeps", "Times that the loop stopped polling", now.sleeps);
      counter("sessions_opened", "Sessions established", now.sessions_opened);
      counter("sessions_lost", "Sessions ended by a failure", now.sessions_lost);
      counter("clients_refused", "Clients that a listener turned away", now.clients_refused);
      counter("rails_opened", "Rails opened", now.rails_opened);
      counter("rails_lost", "Rails that broke or fell silent", now.rails_lost);
      counter("failovers", "Times that a session's frames moved to another link", now.failovers);
      counter("registrations", "Registrations made for regions", now.registrations);
      counter("internal_registrations", "Registrations made for messages", now.internal_registrations);
      gauge("sessions", "Sessions open", now.sessions);
      gauge("domains", "Fabric domains open", now.domains);
      gauge("operations_in_flight", "Operations pending", now.operations_in_flight);
      gauge("pinned_bytes", "Registered memory", now.pinned_bytes);
      gauge("receive_reserved_bytes", "Memory counted against max_received_bytes", now.receive_memory);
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

    void counter(const std::string& name, const char* help, std::uint64_t value, const labels& own = {}) {
      sample(name + "_total", help, kind::Counter, own).counter.value = static_cast<double>(value);
    }
    void gauge(const std::string& name, const char* help, std::uint64_t value, const labels& own = {}) {
      sample(name, help, kind::Gauge, own).gauge.value = static_cast<double>(value);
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
