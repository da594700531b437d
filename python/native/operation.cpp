#include "operation.hpp"

#include <pthread.h>

#include <thread>

#include "support/log.hpp"

namespace cofab::python {
namespace {

// How long a waiting thread runs the loop, during which it takes no signal. Then it sleeps, and the native thread runs.
constexpr std::chrono::milliseconds eager_time{2};

}  // namespace

void operation::start(std::shared_ptr<completions> tell, std::uint64_t token) {
  {
    const std::scoped_lock lock(mutex_);
    if (done_ && tell) return tell->put(token);
    tell_ = std::move(tell);
    token_ = token;
  }
  send_to_engine(true);
}

void operation::send_to_engine(bool wakes) {
  if (std::exchange(started_, true)) return;
  const auto how = brief_ && tell_ ? engine::urgency::soon : engine::urgency::now;
  if (home_->post([self = shared_from_this()] { self->begin(); }, wakes && !noticed_ ? how : engine::urgency::none)) {
    // Read after posting, as the native thread clears it before it looks for commands.
    if (wakes && noticed_ && !*noticed_) home_->wake(how);
    return;
  }
  fail_unstarted(runtime_closed());
}

void operation::fail_unstarted(std::exception_ptr failure) {
  begin_ = nullptr;
  failure_ = std::move(failure);
  done_ = true;
  if (tell_) tell_->put(token_);
}

bool operation::wait(std::optional<double> seconds) {
  if (done_) return true;
  const auto now = steady_clock::now();
  const auto limit = seconds ? now + std::chrono::ceil<steady_clock::duration>(std::chrono::duration<double>(*seconds))
                             : steady_clock::time_point::max();
  wait_eagerly(std::min(limit, now + eager_time));
  while (!done_) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (steady_clock::now() >= limit) return false;
    without_gil([&] { ended_.wait_until(limit); });
  }
  return true;
}

void operation::wait_eagerly(steady_clock::time_point limit) {
  blocks_ = true;
  if (home_->for_blocking_calls_ && home_->baton_.try_take()) {
    try {
      send_to_engine(false);
    } catch (...) {
      home_->baton_.put_down(true);
      throw;
    }
    return without_gil([&] { home_->drive(this, limit); });
  }
  if (!eager_.exchange(true)) ++home_->eager_waiters_;
  start(nullptr, 0);
  if (!done_) without_gil([&] { ended_.wait_until(limit); });
  end_eagerness();
}

void operation::end_eagerness() noexcept {
  if (eager_.exchange(false)) --home_->eager_waiters_;
}

bool operation::wait_or_stop(std::optional<double> seconds) {
  try {
    if (wait(seconds)) return true;
  } catch (const nb::python_error&) {
    stop();
    throw;
  }
  stop();
  try {
    if (failure_) std::rethrow_exception(failure_);
  } catch (const std::system_error& failure) {
    return failure.code() != asio::error::operation_aborted;
  } catch (...) {  // NOLINT(bugprone-empty-catch): `take_result` throws it
  }
  return true;
}

void operation::stop() {
  if (!std::exchange(started_, true))
    return fail_unstarted(std::make_exception_ptr(std::system_error(detail::cancelled())));
  if (done_) return;
  cancel();
  without_gil([this] {
    while (!done_) ended_.wait_until(steady_clock::time_point::max());
  });
}

void operation::run_aside(std::function<starter(const runtime&)> work) {
  auto owner = std::make_shared<const runtime>(home_->runtime());
  std::thread([self = shared_from_this(), owner = std::move(owner), work = std::move(work)]() mutable {
    ::pthread_setname_np(::pthread_self(), "cofab set-up");
    starter rest;
    try {
      rest = std::exchange(work, nullptr)(*owner);
    } catch (...) {
      rest = [failure = std::current_exception()](const operation_ptr& op) { op->fail(failure); };
    }
    // This may be the runtime's last handle by now, which only the native thread may drop while that runs.
    self->home_->post([self, owner = std::move(owner), rest = std::move(rest)] {
      self->home_->closing() ? self->fail(runtime_closed()) : rest(self);
    });
  }).detach();
}

void operation::begin() {
  const operation_ptr self = shared_from_this();
  home_->pending_.insert(self);
  try {
    // What it captured is let go before Python can hear of the end.
    std::exchange(begin_, nullptr)(self);
  } catch (...) {
    fail(std::current_exception());
  }
}

void operation::cancel() {
  if (!started_ || done_) return;
  home_->post([self = shared_from_this()] {
    if (!self->done_ && self->home_->io_) self->signal_.emit(asio::cancellation_type::terminal);
  });
}

void operation::fail(std::exception_ptr failure) noexcept {
  failure_ = std::move(failure);
  finish();
}

void operation::fail(std::error_code code) noexcept {
  if (code == asio::error::operation_aborted && home_->closing()) return fail(runtime_closed());
  const std::string words = explain ? explain(code) : std::string();
  fail(std::make_exception_ptr(error(code, words.empty() ? code.message() : words)));
}

void operation::finish() noexcept {
  const operation_ptr self = shared_from_this();
  held_.clear();
  explain = nullptr;
  home_->pending_.erase(self);
  {
    const std::scoped_lock lock(mutex_);
    done_ = true;
    if (logs_failure_) write_failure();
  }
  end_eagerness();
  home_->announce(self);
}

void operation::tell_waiters() noexcept {
  std::unique_lock lock(mutex_);
  const auto tell = std::move(tell_);
  const std::uint64_t token = token_;
  lock.unlock();
  if (tell) tell->put(token);
  ended_.set();
}

nb::object operation::take_result() {
  if (!done_ || (!result_ && !failure_)) throw std::logic_error("the operation has no result to give");
  release_returned();
  if (failure_) std::rethrow_exception(failure_);
  return std::exchange(result_, nullptr)();
}

void operation::log_failure() {
  const std::scoped_lock lock(mutex_);
  logs_failure_ = true;
  if (done_) write_failure();
}

void operation::write_failure() const noexcept {
  try {
    if (failure_) std::rethrow_exception(failure_);
  } catch (const std::exception& failure) {
    detail::log(log_level::warning, "a transfer that nobody waited for has failed: {}", failure.what());
  }
}

void operation::discard_result() noexcept {
  if (done_) result_ = nullptr;
  release_returned();
}

void bind_operations(nb::module_& module) {
  nb::class_<python_operation>(module, "Operation")
      .def("start", [](python_operation& self) { self.get()->start(nullptr, 0); })
      .def(
          "wait", [](python_operation& self, std::optional<double> seconds) { return self.get()->wait(seconds); },
          nb::arg().none())
      .def(
          "wait_or_stop",
          [](python_operation& self, std::optional<double> seconds) { return self.get()->wait_or_stop(seconds); },
          nb::arg().none())
      .def("stop", [](python_operation& self) { self.get()->stop(); })
      .def("cancel",
           [](python_operation& self) {
             if (!self.inherited()) self.get()->cancel();
           })
      .def("log_failure",
           [](python_operation& self) {
             if (!self.inherited()) self.get()->log_failure();
           })
      .def("done", [](python_operation& self) { return self.get()->done(); })
      .def("succeeded", [](python_operation& self) { return self.get()->succeeded(); })
      .def("result", [](python_operation& self) { return self.get()->take_result(); })
      .def("discard", [](python_operation& self) {
        if (!self.inherited()) self.get()->discard_result();
      });
}

}  // namespace cofab::python
