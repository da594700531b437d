#include "engine.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
#include <asio/executor_work_guard.hpp>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "loop/loop.hpp"
#include "operation.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::python {
namespace {

using namespace std::chrono_literals;

// Waking the thread costs as much as queueing dozens of small messages.
constexpr std::size_t long_run = 8;
constexpr auto nap_length = 100us;

// The longest that an event loop polls for an operation, and the longest step of the loop that counts as small work.
constexpr auto longest_polling = 250us;
constexpr auto longest_step = 200us;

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

std::exception_ptr runtime_closed() { return std::make_exception_ptr(error(errc::closed, "the runtime is closed")); }

handle::~handle() {
  if (!home_) return;
  if (born_.inherited()) {
    std::construct_at(&home_);  // Leaks the engine, whose thread is the parent's.
  } else {
    home_->post([home = home_.get(), id = id_] { home->drop(id); }, engine::urgency::soon);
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
  const auto made = std::make_shared<engine>(for_blocking_calls);
  handle first = made->adopt({});
  std::promise<void> ended;
  running_thread entry{made, made->has_loss_, ended.get_future(), {}};
  const blocked_signals inherited_by_the_thread;
  std::thread([made, ended = std::move(ended)]() mutable {
    ::pthread_setname_np(::pthread_self(), "cofab");
    made->run();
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
    without_gil([this] { drive(nullptr, {}); });
  } else if (how != urgency::none && !(napping_ && patient_run_ >= long_run)) {
    wake(std::move(lock), how);
  }
  return true;
}

void engine::wake(urgency how) { wake(std::unique_lock(mutex_), how); }

// asio::post wakes the thread while it holds locks that the thread then waits for, so the bell is quicker.
void engine::wake(std::unique_lock<std::mutex> lock, urgency how) {
  // Whoever picks the baton up looks for commands.
  if (how == urgency::soon && !for_blocking_calls_ && baton_.is_lying()) return;
  const bool rings = takes_posts_ && !woken_.exchange(true);
  baton_.recall();
  if (!rings) return;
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

detail::loop& engine::take_loop() {
  detail::loop& loop = detail::loop_of(*io_);
  loop.thread.take();
  loop.may_spin = !only_waiters_spin_ || baton_.is_lent();
  return loop;
}

void engine::run_and_lend() {
  const auto wake_all = [](const std::vector<operation_ptr>& ended) {
    for (const operation_ptr& next : ended) next->tell_waiters();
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
    account_.note_loss(baton_.lend([&] {
      if (woken_) baton_.recall();
      wake_all(ended);
    }));
    detail::loop& loop = take_loop();
    run_to_the_end([this] { run_commands(); });
    // At exit, a loop belongs to the thread that gave it its last turn.
    loop.request_turn();
  }
}

void engine::announce(const operation_ptr& ended) {
  // An event loop that could have polled for this one is likely to gain by polling for its next.
  const auto was_quick = [&] {
    const auto now = steady_clock::now();
    return now < ended->polled_until_.load() && account_.pays(now);
  };
  if (wakes_later_ && (for_blocking_calls_ ? ended->blocks_.load() : was_quick())) return to_wake_.push_back(ended);
  if (baton_.is_lent() && ended->is_brief()) account_.note_saving();
  ended->tell_waiters();
}

void engine::drive(const operation* awaited, steady_clock::time_point limit) noexcept {
  const auto is_waiting = [awaited] { return awaited && !awaited->done(); };
  const auto began = steady_clock::now();
  detail::loop& loop = take_loop();
  run_to_the_end([&, first = loop.round()] {
    run_commands();
    if (!awaited && loop.turn_is_due()) loop.turn();  // The message leaves without a trip through Asio's reactor.
    while (is_waiting() && io_->run_one_until(limit) != 0) continue;
    // Even a call that is over at once gives a turn, or a run of them would keep the loop from the peers.
    while (loop.round() == first && io_->poll_one() != 0) continue;
  });
  put_down(is_waiting() || (!for_blocking_calls_ && took_long(began, steady_clock::now())));
}

bool engine::poll(steady_clock::time_point until) noexcept {
  if (!baton_.try_take()) {
    if (baton_.is_lent()) wake();  // Several threads are better served by the native one.
    return false;
  }
  const auto began = steady_clock::now();
  take_loop();
  run_to_the_end([this] {
    run_commands();
    io_->poll_one();
  });
  const auto now = steady_clock::now();
  if (now > until) account_.note_loss(polling_time_);
  const bool goes_on = !took_long(began, now) && now <= until;
  put_down(!goes_on);
  return goes_on;
}

bool engine::took_long(steady_clock::time_point began, steady_clock::time_point now) noexcept {
  if (now - began <= longest_step) return false;
  account_.note_loss(now - began);
  return true;
}

void engine::put_down(bool is_urgent) noexcept {
  baton_.put_down(is_urgent || closing_ || eager_waiters_ != 0);
  if (woken_) baton_.recall();  // `wake` could not while it was borrowed.
}

void engine::run() noexcept {
  {
    const auto until_closed = asio::make_work_guard(*io_);
    run_and_lend();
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

void engine::open(const options& settings, bool only_waiters_spin) {
  if (closing_) throw_gone();
  linger_ = runtime_.emplace(*io_, settings).settings().peer_timeout.value();
  // io_uring finishes a wait on the thread that began it, which by then could be deep in the program's own work.
  may_lend_ = runtime_->settings().event_loop == event_loop_kind::epoll;
  polling_time_ = std::min(longest_polling, runtime_->settings().spin.value());
  only_waiters_spin_ = only_waiters_spin;
  take_loop();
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

void bind_engine(nb::module_& module) {
  // After the interpreter has finalised, so that every atexit function can still use its sessions.
  Py_AtExit(&close_at_exit);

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
