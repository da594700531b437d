#include "memory/gpu.hpp"

#include <algorithm>

namespace cofab::detail {

void gpu_task::add(const piece& next) {
  piece* const last = pieces.empty() ? nullptr : &pieces.back();
  if (last && last->device + last->size == next.device && last->host + last->size == next.host) {
    last->size += next.size;
  } else {
    pieces.push_back(next);
  }
}

void gpu_task::when_over(std::function<void()> then) {
  std::unique_lock lock(mutex_);
  if (now_ != state::over) return when_over_.push_back(std::move(then));
  lock.unlock();
  then();
}

void gpu_task::withdraw(std::error_code reason) noexcept {
  std::unique_lock lock(mutex_);
  if (now_ == state::waiting) end(std::move(lock), reason);
}

bool gpu_task::over() const noexcept {
  const std::scoped_lock lock(mutex_);
  return now_ == state::over;
}

std::error_code gpu_task::result() const noexcept {
  const std::scoped_lock lock(mutex_);
  return result_;
}

bool gpu_task::begin() noexcept {
  const std::scoped_lock lock(mutex_);
  if (now_ != state::waiting) return false;
  now_ = state::begun;
  if (!source.empty()) std::ranges::copy(source, pieces.front().host);
  return true;
}

void gpu_task::finish(std::error_code outcome) noexcept { end(std::unique_lock(mutex_), outcome); }

void gpu_task::end(std::unique_lock<std::mutex> lock, std::error_code outcome) noexcept {
  now_ = state::over;
  result_ = outcome;
  const auto waiting = std::exchange(when_over_, {});
  ended_.notify_all();
  lock.unlock();
  for (const auto& then : waiting) then();
}

void gpu_task::block_until_over() noexcept {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return now_ == state::over; });
}

}  // namespace cofab::detail
