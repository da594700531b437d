#include "support/log.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>

#include "support/standard_streams.hpp"

namespace cofab {
namespace {

std::atomic<log_level> threshold{log_level::warning};
std::atomic<bool> set_by_program{false};

struct guarded_sink {
  guarded_sink();

  std::mutex mutex;
  log_sink sink;
};

// Never destroyed: a static io_context logs while it closes its sessions at exit.
guarded_sink& installed() {
  static auto* const instance = new guarded_sink;
  return *instance;
}

// The thread that held the lock is not in the child.
guarded_sink::guarded_sink() {
  ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(&installed().mutex); });
}

}  // namespace

void set_log_sink(log_sink sink) {
  const std::scoped_lock lock(installed().mutex);
  installed().sink.swap(sink);
}

void set_log_level(log_level level) {
  set_by_program = true;
  threshold = level;
}

void detail::default_log_level(log_level level) noexcept {
  if (!set_by_program) threshold = level;
}

bool detail::log_enabled(log_level level) noexcept { return level >= threshold.load(std::memory_order_relaxed); }

void detail::write_log(log_level level, std::string_view line) noexcept {
  const std::scoped_lock lock(installed().mutex);
  try {
    if (installed().sink) return installed().sink(level, line);
  } catch (...) {  // The line goes to standard error instead.
  }
  if (!has_standard_error()) return;
  const char* name = level == log_level::debug ? "debug" : level == log_level::info ? "info" : "warning";
  (void)std::fprintf(stderr, "cofab %s: %.*s\n", name, static_cast<int>(line.size()), line.data());
}

}  // namespace cofab
