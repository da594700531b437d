#include "engine.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
#include <asio/executor_work_guard.hpp>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "loop/loop.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::python {
namespace {

using namespace std::chrono_literals;

// Waking the thread costs as much as queueing dozens of small messages.
constexpr std::size_t long_run = 8;
constexpr auto nap_length = 100us;

// How long a waiting thread runs the loop, during which it takes no signal. Then it sleeps, and the native thread runs.
constexpr auto eager_time = 2ms;

// For a thread that is stuck in a call that blocks, such as a launcher's.
constexpr auto patience_at_exit = 5s;

struct running_thread {
  std::weak_ptr<engine> target;
  std::shared_ptr<const std::atomic<bool>> has_loss;
  std::future<void> ended;
  birth born;
};

// Under the GIL. It is never destroyed, since it is used at exit.
std::vector<running_thread>& running_threads() {
  static auto& only = *new std::vector<running_thread>;
  return only;
}

/// A thread inherits its maker's mask. Faults stay deliverable, for faulthandler.
class blocked_signals {
 public:
  blocked_signals() noexcept {
    sigset_t all;
    ::sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&all, fault);
    ::pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  blocked_signals(const blocked_signals&) = delete;
  blocked_signals& operator=(const blocked_signals&) = delete;
  ~blocked_signals() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

std::exception_ptr runtime_closed() { return std::make_exception_ptr(error(errc::closed, "the runtime is closed")); }

template <class Run>
void run_to_the_end(Run run) noexcept {
  for (;;) {
    try {
      return run();
    } catch (const std::exception& failure) {
      detail::log(log_level::warning, "the runtime's thread goes on after an error: {}", failure.what());
    }
  }
}

// Before Python 3.14, a daemon thread that asks for the GIL during finalisation is ended by unwinding its stack, which
// nanobind's noexcept frames would turn into an abort. So such a thread sleeps for good, as it does from 3.14 on.
void retake_gil(PyThreadState* own) noexcept {
  try {
    PyEval_RestoreThread(own);
  } catch (...) {
    for (;;) ::pause();
  }
}

template <class Block>
void without_gil(Block block) noexcept {
  PyThreadState* const own = PyEval_SaveThread();
  block();
  retake_gil(own);
}

// As when Python cannot flush its standard output, a program that lost messages does not end with status 0.
void close_at_exit() {
  const bool lost = engine::close_all();
  print_warnings();
  const auto fail = [](int status, void* /*unused*/) {
    if (status != 0) return;
    (void)std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  };
  if (lost) ::on_exit(fail, nullptr);
}

}  // namespace

handle::~handle() {
  if (!home_) return;
  if (born_.inherited()) {
    std::construct_at(&home_);  // Leaks the engine, whose thread is the parent's.
  } else {
    home_->post([home = home_.get(), id = id_] { home->drop(id); });
  }
}

const std::shared_ptr<engine>& handle::home() const {
  born_.require_own();
  return home_;
}

void handle::require_same_runtime(const handle& other) const {
  if (home() != other.home()) throw error(errc::invalid_argument, "that session or listener is of another runtime");
}

handle engine::launch(bool for_blocking_calls) {
  std::erase_if(running_threads(), [](const running_thread& next) {
    return !next.born.inherited() && next.ended.wait_for(0s) == std::future_status::ready && !*next.has_loss;
  });
  const auto made = std::make_shared<engine>();
  handle first = made->adopt({});
  std::promise<void> ended;
  running_thread entry{made, made->has_loss_, ended.get_future(), {}};
  const blocked_signals inherited_by_the_thread;
  std::thread([made, for_blocking_calls, ended = std::move(ended)]() mutable {
    ::pthread_setname_np(::pthread_self(), "cofab");
    made->run(for_blocking_calls);
    ended.set_value_at_thread_exit();
  }).detach();
  running_threads().push_back(std::move(entry));
  return first;
}

bool engine::close_all() noexcept {
  for (const running_thread& next : running_threads()) {
    if (const auto target = next.born.inherited() ? nullptr : next.target.lock())
      target->post([home = target.get()] { home->close(); });
  }
  bool lost = false;
  for (const running_thread& next : running_threads()) {
    if (next.born.inherited()) continue;
    while (next.ended.wait_for(patience_at_exit) != std::future_status::ready) {
      if (const auto target = next.target.lock(); target && !target->closing()) break;
    }
    lost = lost || *next.has_loss;
  }
  return lost;
}

void engine::note_loss(const error& loss) {
  detail::log(log_level::warning, "{}", loss.what());
  const std::scoped_lock lock(mutex_);
  if (closing_ && !has_loss_->exchange(true)) loss_ = std::make_exception_ptr(loss);
}

void engine::raise_loss() {
  const std::scoped_lock lock(mutex_);
  if (has_loss_->exchange(false)) std::rethrow_exception(std::exchange(loss_, nullptr));
}

bool engine::post(std::function<void()> command, urgency how) {
  std::unique_lock lock(mutex_);
  if (ended_) return false;
  commands_.push_back(std::move(command));
  patient_run_ = how == urgency::patient ? patient_run_ + 1 : 0;
  if (how == urgency::patient && patient_run_ < long_run && baton_.try_take()) {
    lock.unlock();
    drive(nullptr, {});
  } else if (how != urgency::none && !(napping_ && patient_run_ >= long_run)) {
    wake(std::move(lock));
  }
  return true;
}

void engine::wake() { wake(std::unique_lock(mutex_)); }

// asio::post wakes the thread while it holds locks that the thread then waits for, so the bell is quicker.
void engine::wake(std::unique_lock<std::mutex> lock) {
  baton_.recall();
  if (!takes_posts_ || std::exchange(woken_, true)) return;
  if (!hears_bell_) return asio::post(*io_, [this] { run_commands(cause::wake); });
  lock.unlock();
  ::eventfd_write(bell_.get(), 1);
}

void engine::listen_for_bell() {
  bell_reader_->async_read_some(asio::buffer(&rings_, sizeof rings_), [this](std::error_code, std::size_t) {
    run_commands(cause::wake);
    if (!closing_) listen_for_bell();
  });
}

void engine::run_commands(cause why) {
  std::vector<std::function<void()>> batch;
  bool naps = false;
  {
    const std::scoped_lock lock(mutex_);
    batch.swap(commands_);
    if (why == cause::wake) woken_ = false;
    if (why == cause::nap) napping_ = false;
    if (why == cause::nap && batch.empty()) patient_run_ = 0;
    naps = nap_ && patient_run_ >= long_run && !std::exchange(napping_, true);
  }
  if (naps) {
    nap_->expires_after(nap_length);
    nap_->async_wait([this](std::error_code /*never cancelled*/) { run_commands(cause::nap); });
  }
  for (auto& command : batch) std::exchange(command, nullptr)();
}

void engine::run_and_lend() {
  const auto wake_all = [](const std::vector<operation_ptr>& ended) {
    for (const operation_ptr& next : ended) next->ended_.set();
  };
  for (bool running = true; running;) {
    wakes_later_ = may_lend_;
    run_to_the_end([&] { running = io_->run_one() != 0; });
    wakes_later_ = false;
    if (to_wake_.empty()) continue;
    const std::vector<operation_ptr> ended = std::exchange(to_wake_, {});
    if (closing_ || eager_waiters_ != 0) {
      wake_all(ended);
      continue;
    }
    detail::loop& loop = detail::loop_of(*io_);
    baton_.lend([&] { wake_all(ended); });
    loop.thread.take();
    // At exit, a loop belongs to the thread that gave it its last turn.
    loop.request_turn();
  }
}

void engine::drive(const operation* awaited, steady_clock::time_point limit) noexcept {
  const auto is_waiting = [awaited] { return awaited && !awaited->done(); };
  detail::loop& loop = detail::loop_of(*io_);
  loop.thread.take();
  run_to_the_end([&, first = loop.round()] {
    run_commands();
    if (!awaited && loop.turn_is_due()) loop.turn();  // The message leaves without a trip through Asio's reactor.
    while (is_waiting() && io_->run_one_until(limit) != 0) continue;
    // Even a call that is over at once gives a turn, or a run of them would keep the loop from the peers.
    while (loop.round() == first && io_->poll_one() != 0) continue;
  });
  baton_.put_down(is_waiting() || closing_ || eager_waiters_ != 0);
}

void engine::run(bool for_blocking_calls) noexcept {
  {
    const auto until_closed = asio::make_work_guard(*io_);
    for_blocking_calls ? run_and_lend() : run_to_the_end([this] { io_->run(); });
  }
  io_->restart();
  // The sessions have ended, and this lets what waited on them finish.
  if (!hurried_) run_to_the_end([this, limit = std::chrono::steady_clock::now() + linger_] { io_->run_until(limit); });
  {
    const std::scoped_lock lock(mutex_);
    takes_posts_ = false;
  }
  nap_.reset();
  bell_reader_.reset();
  io_.reset();
  {
    const std::scoped_lock lock(mutex_);
    ended_ = true;
  }
  // Only now is the memory of those that are left out of the fabric's reach.
  run_commands();
  while (!pending_.empty()) operation_ptr(*pending_.begin())->fail(runtime_closed());
}

void engine::open(const options& settings) {
  if (closing_) throw_gone();
  linger_ = runtime_.emplace(*io_, settings).settings().peer_timeout.value();
  // io_uring finishes a wait on the thread that began it, which by then could be deep in the program's own work.
  may_lend_ = runtime_->settings().event_loop == event_loop_kind::epoll;
  nap_.emplace(*io_);
  // Blocking, so that io_uring waits and reads in one step.
  bell_ = open_eventfd(0);
  const int own = ::fcntl(bell_.get(), F_DUPFD_CLOEXEC, 0);
  if (own < 0) throw std::system_error(errc::out_of_resources);
  bell_reader_.emplace(*io_, own);
  listen_for_bell();
  const std::scoped_lock lock(mutex_);
  hears_bell_ = true;
}

void engine::close() {
  if (closing_.exchange(true)) return;
  // A read of the bell would keep the io_context from running out of work, so this ring is the last.
  if (const std::scoped_lock lock(mutex_); std::exchange(hears_bell_, false)) ::eventfd_write(bell_.get(), 1);
  asio::post(*io_, [this] { run_commands(cause::wake); });  // For a ring that comes too late to be heard.
  for (const operation_ptr& next : std::vector(pending_.begin(), pending_.end())) {
    if (!next->done()) next->signal_.emit(asio::cancellation_type::terminal);
  }
  std::exchange(objects_, {});
  if (!runtime_) return io_->stop();
  // A session's close gives up by itself, once its peer has made no progress for peer_timeout.
  delivering_ = detail::internals::core(*runtime_);
  delivering_.lock()->close_all([this] {
    if (!hurried_) io_->stop();
  });
  runtime_.reset();
}

void engine::hurry() {
  hurried_ = true;
  if (const auto core = delivering_.lock()) core->abort_all();
  if (io_) io_->stop();
}

const runtime& engine::runtime() const {
  if (!runtime_) throw_gone();
  return *runtime_;
}

void engine::throw_gone() const {
  if (closing_) std::rethrow_exception(runtime_closed());
  throw error(errc::closed, "this object has been closed, or its call has ended");
}

handle engine::adopt(std::any object) {
  if (!closing_) objects_.emplace(++last_id_, std::move(object));
  return {shared_from_this(), last_id_};
}

void engine::drop(std::uint64_t id) {
  objects_.extract(id);
  if (objects_.empty()) close();
}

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
  const auto how = wakes && !noticed_ ? engine::urgency::now : engine::urgency::none;
  if (home_->post([self = shared_from_this()] { self->begin(); }, how)) {
    // Read after posting, as the native thread clears it before it looks for commands.
    if (wakes && noticed_ && !*noticed_) home_->wake();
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
  if (home_->baton_.try_take()) {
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
  std::unique_lock lock(mutex_);
  done_ = true;
  const auto tell = std::move(tell_);
  const std::uint64_t token = token_;
  if (logs_failure_) write_failure();
  lock.unlock();
  if (tell) tell->put(token);
  end_eagerness();
  blocks_ && home_->wakes_later_ ? home_->to_wake_.push_back(self) : ended_.set();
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

void bind_engine(nb::module_& module) {
  // After the interpreter has finalised, so that every atexit function can still use its sessions.
  Py_AtExit(&close_at_exit);

  using python_mailbox = per_process<std::shared_ptr<completions>>;
  nb::class_<python_mailbox>(module, "Mailbox")
      .def("__init__", [](python_mailbox* self) { new (self) python_mailbox(std::make_shared<completions>()); })
      .def("fileno", [](python_mailbox& self) { return self.get()->fd(); })
      .def("take", [](python_mailbox& self) { return self.get()->take(); });

  nb::class_<python_operation>(module, "Operation")
      .def("start", [](python_operation& self, python_mailbox& tell,
                       std::uint64_t token) { self.get()->start(tell.get(), token); })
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

  const nb::class_<handle> handle_type(module, "Handle");

  module.def("launch", &engine::launch);
  module.def("close_all", &engine::close_all);
  module.def("raise_loss", [](const handle& closed) { closed.home()->raise_loss(); });
  // Unlike dropping the handle, it can be waited for.
  module.def("drop", [](const handle& object) {
    return on_engine(object,
                     [id = object.id()](const operation_ptr& op) { op->succeed_with([&] { op->home().drop(id); }); });
  });
  // It ends, with errc::closed, when the thread does.
  module.def("close_runtime", [](const handle& any) {
    return on_engine(any, [](const operation_ptr& op) {
      engine& home = op->home();
      home.close();
      op->slot().assign([&home](asio::cancellation_type /*type*/) { home.hurry(); });
    });
  });
}

}  // namespace cofab::python
