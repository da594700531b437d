// What each of a runtime's operations carries. `start` is compiled in the runtime.
#pragma once

#include <memory>
#include <string>

#include <cofab/detail/connect_operations.hpp>
#include <cofab/detail/timer.hpp>
#include <cofab/region.hpp>

namespace cofab::detail {

class runtime_core;
class dialer;
class gpu_wait;

struct connect_operation : session_result {
  connect_operation(std::shared_ptr<runtime_core> from, std::string to, std::string* words = nullptr,
                    std::string_view own_secret = {}) noexcept
      : runtime(std::move(from)), address(std::move(to)), cause(words), secret(own_secret) {}
  void start() noexcept;

  std::shared_ptr<runtime_core> runtime;
  std::string address;
  std::string* cause = nullptr;   // Takes the words for a failure.
  std::string_view secret;        // Empty for the runtime's.
  dialer* in_progress = nullptr;  // Owned by the runtime.
};

struct ready_operation : operation {
  ready_operation(std::shared_ptr<runtime_core> on, region of) noexcept
      : runtime(std::move(on)), memory(std::move(of)) {}
  void start() noexcept;

  std::shared_ptr<runtime_core> runtime;
  region memory;
  std::shared_ptr<gpu_wait> wait;
};

struct sleep_operation : operation, timer {
  sleep_operation(std::shared_ptr<runtime_core> on, duration length) noexcept;
  ~sleep_operation() override { stop(); }  // Before the runtime, and with it the loop, can go.
  void start() noexcept;
  void on_expiry() override;
  void on_abandoned() override { on_expiry(); }

  std::shared_ptr<runtime_core> runtime;
  duration delay;
};

}  // namespace cofab::detail
