#include "loop/loop_thread.hpp"

#include <future>

#include <cofab/error.hpp>

namespace cofab::detail {

constinit thread_local std::uint64_t thread_number = 0;

std::weak_ptr<void> life_of_this_thread() {
  thread_local const auto life = std::make_shared<bool>();
  return life;
}

void loop_thread::take() noexcept {
  static std::atomic<std::uint64_t> last_number = 0;
  if (thread_number == 0) thread_number = ++last_number;
  user_.store(thread_number, std::memory_order_relaxed);
}

void loop_thread::note_runner() {
  const std::scoped_lock lock(mutex_);
  runner_ = life_of_this_thread();
}

void loop_thread::take_if_free(asio::io_context& io) {
  const bool runs_it = io.get_executor().running_in_this_thread();
  if (in_turn_.load(std::memory_order_relaxed) || (!runs_it && is_run_elsewhere(io)))
    throw error(errc::wrong_thread, make_error_code(errc::wrong_thread).message());
  if (runs_it) note_runner();
  take();
}

// Asio cannot say whether a thread is asleep inside `run`, or has left `run_for` and handed the io_context on. Only the
// first would run a handler. A program that does the second waits here once.
bool loop_thread::is_run_elsewhere(asio::io_context& io) {
  constexpr std::chrono::milliseconds patience{200};
  if (const std::scoped_lock lock(mutex_); runner_.expired()) return false;
  if (is_passed_around_ || io.stopped()) return false;
  const auto ran = std::make_shared<std::promise<void>>();
  const std::future<void> answer = ran->get_future();
  asio::post(io, [ran] { ran->set_value(); });
  if (answer.wait_for(patience) == std::future_status::ready) return true;
  if (in_turn_.load(std::memory_order_relaxed)) return true;
  is_passed_around_ = true;
  return false;
}

}  // namespace cofab::detail
