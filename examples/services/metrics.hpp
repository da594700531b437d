// Serves a runtime's stats() to Prometheus.
#pragma once

#include <cofab/cofab.hpp>

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <future>

namespace service {

class metrics_endpoint {
 public:
  metrics_endpoint(const cofab::runtime& runtime, const std::string& address)
      : source_(std::make_shared<collector>(runtime)), exposer_(address, 1) {
    exposer_.RegisterCollectable(source_);
  }

  [[nodiscard]] int port() const { return exposer_.GetListeningPorts().at(0); }

 private:
  class collector final : public prometheus::Collectable {
   public:
    explicit collector(const cofab::runtime& runtime) : runtime_(runtime), loop_(runtime.get_executor()) {}

    // This runs on the exposer's thread, and a runtime may be used only on its own.
    std::vector<prometheus::MetricFamily> Collect() const override {
      std::future<cofab::runtime_stats> asked =
          asio::post(loop_, std::packaged_task([runtime = runtime_] { return runtime.stats(); }));
      // The loop does not answer while it is waiting for this thread to end.
      if (asked.wait_for(std::chrono::seconds(2)) != std::future_status::ready) return {};
      const cofab::runtime_stats now = asked.get();
      return {
          counter("messages_sent", "Messages sent", now.messages_sent),
          counter("messages_received", "Messages received", now.messages_received),
          counter("sent_bytes", "Bytes sent in messages", now.bytes_sent),
          counter("received_bytes", "Bytes received in messages", now.bytes_received),
          counter("written_bytes", "Bytes written into peers' memory", now.bytes_written),
          counter("read_bytes", "Bytes read from peers' memory", now.bytes_read),
          counter("frames_sent", "Frames sent", now.frames_sent),
          counter("refused_posts", "Posts that the provider had no room for", now.refused_posts),
          counter("credit_stalls", "Times that sending waited for the peer", now.credit_stalls),
          counter("errors", "Operations that failed", now.errors),
          counter("sleeps", "Times that the loop stopped polling", now.sleeps),
          counter("sessions_opened", "Sessions established", now.sessions_opened),
          counter("sessions_lost", "Sessions ended by a failure", now.sessions_lost),
          counter("registrations", "Registrations made for regions", now.registrations),
          counter("internal_registrations", "Registrations made for messages", now.internal_registrations),
          gauge("sessions", "Sessions open", now.sessions),
          gauge("domains", "Fabric domains open", now.domains),
          gauge("operations_in_flight", "Operations pending", now.operations_in_flight),
          gauge("pinned_bytes", "Registered memory", now.pinned_bytes),
          gauge("receive_reserved_bytes", "Memory counted against max_received_bytes", now.receive_memory),
      };
    }

   private:
    static prometheus::MetricFamily counter(const std::string& name, const char* help, std::uint64_t value) {
      prometheus::ClientMetric sample;
      sample.counter.value = static_cast<double>(value);
      return {"cofab_" + name + "_total", help, prometheus::MetricType::Counter, {sample}};
    }

    static prometheus::MetricFamily gauge(const std::string& name, const char* help, std::uint64_t value) {
      prometheus::ClientMetric sample;
      sample.gauge.value = static_cast<double>(value);
      return {"cofab_" + name, help, prometheus::MetricType::Gauge, {sample}};
    }

    cofab::runtime runtime_;
    cofab::runtime::executor_type loop_;
  };

  std::shared_ptr<collector> source_;
  prometheus::Exposer exposer_;
};

}  // namespace service
