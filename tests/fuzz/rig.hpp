// A loop and a runtime with no Asio and no network, whose turns and clock a fuzz target drives.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>

#include "session/session_core.hpp"

namespace fuzz {

using namespace cofab::detail;

struct no_watch final : fd_watch {
  void arm() override {}
};

struct manual_driver final : driver {
  void schedule_turn() override { due = true; }
  void wake_at(std::optional<time_point> /*when*/) override {}
  std::unique_ptr<fd_watch> watch(int /*fd*/, readiness /*awaited*/, poller& /*target*/) override {
    return std::make_unique<no_watch>();
  }
  void post(std::function<void()> job) override { job(); }
  bool due = false;
};

struct plain_domain final : domain {
  plain_domain() { traits_.target_moves_data = true; }
  std::unique_ptr<registration> register_memory(std::span<const std::byte> /*memory*/, usage /*purpose*/) override {
    return std::make_unique<registration>();
  }
};

struct no_network final : network {
  [[nodiscard]] std::vector<std::shared_ptr<domain>> domains() const override {
    return {std::make_shared<plain_domain>()};
  }
  std::unique_ptr<transport> attach(loop& /*owner*/, std::shared_ptr<registry> /*memory*/,
                                    std::size_t /*member*/) override {
    return nullptr;
  }
};

/// Reports come only from a turn.
inline void in_turn(loop& on, std::function<void()> work) {
  struct step final : deferred_work {
    void run() override { call(); }
    std::function<void()> call;
  } next;
  next.call = std::move(work);
  on.defer(next);
  while (next.linked()) on.turn();
}

struct rig {
  void settle() {
    while (std::exchange(runner.due, false)) on->turn();
  }

  manual_driver runner;
  time_point clock{};
  std::shared_ptr<loop> on = std::make_shared<loop>(runner, &clock);
  std::shared_ptr<runtime_core> runtime =
      std::make_shared<runtime_core>(on, shared_resources(small_messages(), std::make_shared<no_network>()), 0);

 private:
  static settings small_messages() {
    settings config;
    config.max_message_size = 1 << 20;
    return config;
  }
};

}  // namespace fuzz
