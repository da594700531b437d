// Runs a loop as a service of an asio::io_context.
#include "loop/service.hpp"

#include <cofab/detail/asio_errors.hpp>
#include <cofab/detail/block_cache.hpp>

#include <sys/timerfd.h>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/system_executor.hpp>

#include "loop/fork_guard.hpp"
#include "loop/poll_uring.hpp"
#include "support/log.hpp"
#include "support/settings.hpp"
#include "support/standard_streams.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {
namespace {

// Asio queues what became ready during a turn behind the next one, and so too what that handler starts: a timer set
// there would only begin to run a turn later.
constexpr std::chrono::microseconds long_turn{50};
constexpr int yields_after_long_turn = 3;

template <class Function>
struct cached_handler : Function {
  using allocator_type = cached_allocator<void>;
  [[nodiscard]] allocator_type get_allocator() const noexcept { return {}; }
};

template <class Function>
cached_handler<Function> from_cache(Function function) {
  return {std::move(function)};
}

/// A one-shot wait, in Asio's reactor, for an fd that someone else owns.
class reactor_wait final : public fd_watch {
 public:
  reactor_wait(asio::io_context& io, const loop& owner, int fd, readiness awaited, std::function<void()> on_ready)
      : file_(io, fd),
        owner_(owner),
        awaited_(awaited == readiness::readable ? asio::posix::descriptor_base::wait_read
                                                : asio::posix::descriptor_base::wait_write),
        state_(std::make_shared<state>(state{std::move(on_ready)})) {}
  reactor_wait(const reactor_wait&) = delete;
  reactor_wait& operator=(const reactor_wait&) = delete;
  ~reactor_wait() override {
    state_->awaited = 0;
    if (!owner_.runner()) return;  // What a forked child inherits outlives the io_context.
    file_.release();
    std::destroy_at(&file_);
  }

  void arm() override {
    if (state_->awaited != 0) return;
    file_.async_wait(awaited_, from_cache([seen = state_, number = ++waits_](const asio_code& /*result*/) {
                       if (seen->awaited != number) return;
                       seen->awaited = 0;
                       seen->on_ready();
                     }));
    state_->awaited = waits_;
  }

  void cancel() {
    if (std::exchange(state_->awaited, 0) != 0) file_.cancel();
  }

 private:
  struct state {
    std::function<void()> on_ready;
    std::uint64_t awaited = 0;  // Which wait's handler counts, if any: a cancelled one's may already be queued.
  };

  union {
    asio::posix::basic_stream_descriptor<asio::io_context::executor_type> file_;
  };
  const loop& owner_;
  asio::posix::descriptor_base::wait_type awaited_;
  std::shared_ptr<state> state_;
  std::uint64_t waits_ = 0;
};

/// Null for epoll, where Asio's reactor waits for each fd.
std::shared_ptr<poll_uring> open_uring(std::optional<event_loop_kind> wanted) {
  if (wanted == event_loop_kind::epoll) return nullptr;
  try {
    return std::make_shared<poll_uring>();
  } catch (const error& refusal) {
    if (wanted || refusal.code() != errc::io_uring_unavailable) throw;
    log(log_level::info, "running on epoll: {}", refusal.what());
    return nullptr;
  }
}

class loop_service final : public asio::execution_context::service, public driver, fork_guard::kernel_side {
 public:
  static inline asio::execution_context::id id;

  loop_service(asio::execution_context& context, asio::io_context& io, const time_point* virtual_clock,
               std::optional<event_loop_kind> wanted)
      : service(context), io_(io), executor_(io.get_executor()), loop_(std::make_shared<loop>(*this, virtual_clock)) {
    if (virtual_clock) return;
    // Not an Asio timer: those share one timerfd, which a forked child could set.
    timer_ = unique_fd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    if (!timer_) throw asio_exception(asio_code(errno, asio::error::get_system_category()));
    // This makes the reactor's services. Services shut down newest first, so they must exist before this one does.
    timer_wait_.emplace(io, *loop_, timer_.get(), readiness::readable, [this] {
      armed_for_.reset();
      turn_now();
    });
    uring_ = open_uring(wanted);
    if (uring_) wait_for_uring();
    forks_.emplace(io, *loop_, static_cast<kernel_side&>(*this));
  }

  // asio::use_service needs this to compile, and is only called once the service exists.
  explicit loop_service(asio::execution_context& context) : loop_service(context, no_runtime(), nullptr, {}) {}

  ~loop_service() override { loop_->detach(); }

  [[noreturn]] static asio::io_context& no_runtime() {
    raise(errc::invalid_argument,
          "cofab::within and cofab::offload need a runtime's loop: create a runtime on this io_context first");
  }

  [[nodiscard]] const std::shared_ptr<loop>& hosted() const noexcept { return loop_; }
  [[nodiscard]] asio::io_context& io() const noexcept { return io_; }
  [[nodiscard]] const asio::any_io_executor& executor() const noexcept { return executor_; }
  [[nodiscard]] event_loop_kind kind() const noexcept override {
    return uring_ ? event_loop_kind::io_uring : event_loop_kind::epoll;
  }

  void schedule_turn() override {
    if (!std::exchange(turn_is_due_, true)) post_turn();
  }

  void wake_at(std::optional<time_point> when) override {
    // Waking early costs one turn, which is less than moving the timer every time.
    if (!timer_wait_ || (when && armed_for_ && *armed_for_ <= *when)) return;
    armed_for_ = when;
    if (!when) return timer_wait_->cancel();
    const auto seconds = std::chrono::floor<std::chrono::seconds>(when->time_since_epoch());
    const itimerspec setting{{}, {seconds.count(), (when->time_since_epoch() - seconds).count()}};
    ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
    timer_wait_->arm();
  }

  std::unique_ptr<fd_watch> watch(int fd, readiness awaited, poller& target) override {
    if (uring_) return uring_->watch(fd, awaited, target);
    return std::make_unique<reactor_wait>(io_, *loop_, fd, awaited, [&target] { target.on_readable(); });
  }

  void post(std::function<void()> job) override { asio::post(io_, std::move(job)); }

  void take_over() override { forks_.value().take_over(); }
  void bind_to_process() noexcept override {
    if (forks_) forks_->claim();
  }
  [[nodiscard]] bool on_offer() const noexcept override { return forks_ && forks_->on_offer(); }

 private:
  void post_turn() {
    asio::post(io_, from_cache([this] {
                 if (yields_owed_ == 0) return run_turn();
                 --yields_owed_;
                 post_turn();
               }));
  }

  /// From a handler of the reactor, which spares a trip through it.
  void turn_now() {
    if (!std::exchange(turn_is_due_, true)) run_turn();
  }

  void run_turn() {
    if (uring_ && !loop_->inherited()) uring_->collect();
    turn_is_due_ = false;
    if (loop_->inherited()) return;
    if (forks_) forks_->on_turn();
    if (loop_->turn() > long_turn) yields_owed_ = yields_after_long_turn;
    if (!uring_wait_ || loop_->inherited()) return;
    uring_->submit();
    // While turns follow each other they read the uring themselves.
    if (!turn_is_due_) uring_->waiting() ? uring_wait_->arm() : uring_wait_->cancel();
  }

  void wait_for_uring() {
    uring_wait_.emplace(io_, *loop_, uring_->fd(), readiness::readable, [this] { turn_now(); });
  }

  void leave_to_parent() noexcept override {
    if (!uring_) return;
    uring_->leave();
    blank_fd(uring_->fd());
  }

  void renew() override {
    if (uring_) {
      uring_wait_.reset();
      uring_->reopen();
      wait_for_uring();
    }
    schedule_turn();  // One may have been skipped while the loop was the parent's.
  }

  void notify_fork(asio::execution_context::fork_event event) override {
    if (forks_ && event == asio::execution_context::fork_child) forks_->on_reactor_renewed();
  }

  void shutdown() override {
    if (forks_) forks_->on_shutdown();
    loop_->shut_down();
    timer_wait_.reset();
    uring_wait_.reset();
  }

  asio::io_context& io_;
  asio::any_io_executor executor_;
  std::shared_ptr<loop> loop_;
  unique_fd timer_;
  std::optional<reactor_wait> timer_wait_;
  std::optional<time_point> armed_for_;
  std::shared_ptr<poll_uring> uring_;
  std::optional<reactor_wait> uring_wait_;
  std::optional<fork_guard> forks_;
  int yields_owed_ = 0;
  bool turn_is_due_ = false;
};

loop_service& service_of(loop& owner) {
  owner.require_own();
  driver* const runner = owner.runner();
  if (!runner) raise(errc::closed, "the io_context that this object ran on has been destroyed");
  return static_cast<loop_service&>(*runner);
}

}  // namespace

std::shared_ptr<loop> loop_for(asio::io_context& io, const time_point* virtual_clock,
                               std::optional<event_loop_kind> wanted) {
  asio::execution_context& context = io;
  if (has_loop(context)) {
    const loop_service& existing = service_of(loop_of(context));
    if (wanted && wanted != existing.kind()) {
      raise(
          errc::invalid_option,
          "event_loop is {}, and an earlier runtime has put this io_context on {}: give both the same, or use another "
          "io_context",
          name_of(*wanted), name_of(existing.kind()));
    }
    return existing.hosted();
  }
  fill_standard_fds();
  try {
    return asio::make_service<loop_service>(context, io, virtual_clock, wanted).hosted();
  } catch (const error&) {
    throw;
  } catch (const asio_exception& failure) {
    raise(errc::out_of_resources, "the event loop could not start ({}): raise the limit on files (ulimit -n)",
          failure.what());
  }
}

bool has_loop(asio::execution_context& context) { return asio::has_service<loop_service>(context); }

loop& loop_of(asio::execution_context& context) { return *asio::use_service<loop_service>(context).hosted(); }

const asio::any_io_executor& executor_of(loop& owner) { return service_of(owner).executor(); }

asio::io_context::executor_type io_executor_of(loop& owner) { return service_of(owner).io().get_executor(); }

void require_usable(loop& owner) {
  service_of(owner);
  if (!owner.thread.is_this()) require_thread(owner);
}

void require_thread(loop& owner) {
  if (owner.thread.is_this()) return;
  // Such a loop runs nothing of the program's again, and the destructors of a program that is ending must not throw.
  if (owner.inherited() || !owner.runner() || owner.winding_down()) return owner.thread.take();
  owner.thread.take_if_free(static_cast<loop_service*>(owner.runner())->io());
}

asio::any_io_executor executor_from_any_thread(loop& owner) {
  asio::any_io_executor home = asio::system_executor();
  owner.with_driver([&home](driver& runner) { home = static_cast<loop_service&>(runner).executor(); });
  return home;
}

std::error_code end_of_session() noexcept { return asio_code(asio::error::eof); }
std::error_code cancelled() noexcept { return asio_code(asio::error::operation_aborted); }

}  // namespace cofab::detail
