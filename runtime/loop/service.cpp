// Runs a loop as a service of an asio::io_context.
#include "loop/service.hpp"

#include <cofab/detail/deadline.hpp>

#include <sys/resource.h>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>
#include <asio/system_executor.hpp>

#include "loop/fork_guard.hpp"
#include "support/log.hpp"
#include "support/standard_streams.hpp"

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

// One-shot on purpose: a multishot poll misses bytes that one progress call leaves in a socket.
class asio_watch final : public descriptor_watch {
 public:
  asio_watch(asio::io_context& io, int fd, readiness awaited, poller& target)
      : descriptor_(io, fd),
        owner_(target.owner()),
        awaited_(awaited == readiness::readable ? asio::posix::descriptor_base::wait_read
                                                : asio::posix::descriptor_base::wait_write),
        state_(std::make_shared<state>(state{&target})) {}
  asio_watch(const asio_watch&) = delete;
  asio_watch& operator=(const asio_watch&) = delete;
  ~asio_watch() override {
    state_->target = nullptr;
    if (owner_.inherited()) return;  // The wait is the parent's too.
    descriptor_.release();           // The descriptor is someone else's.
    std::destroy_at(&descriptor_);
  }

  void arm() override {
    if (std::exchange(state_->waiting, true)) return;
    descriptor_.async_wait(awaited_, from_cache([seen = state_](const asio_code& /*result*/) {
                             seen->waiting = false;
                             if (seen->target) seen->target->on_readable();
                           }));
  }

 private:
  struct state {
    poller* target;
    bool waiting = false;
  };

  union {
    asio::posix::basic_stream_descriptor<asio::io_context::executor_type> descriptor_;
  };
  const loop& owner_;
  asio::posix::descriptor_base::wait_type awaited_;
  std::shared_ptr<state> state_;
};

class loop_service final : public asio::execution_context::service, public driver {
 public:
  static inline asio::execution_context::id id;

  loop_service(asio::execution_context& context, asio::io_context& io, const time_point* virtual_clock)
      : service(context), io_(io), executor_(io.get_executor()), loop_(std::make_shared<loop>(*this, virtual_clock)) {
    if (virtual_clock) return;
    // Services shut down newest first, so those that this one uses must exist before it does.
    timer_.emplace(io);
    const asio::posix::stream_descriptor creates_its_service(io);
    forks_.emplace(io, *loop_);
  }

  // asio::use_service needs this to compile, and is only called once the service exists.
  explicit loop_service(asio::execution_context& context) : loop_service(context, no_runtime(), nullptr) {}

  ~loop_service() override { loop_->detach(); }

  [[noreturn]] static asio::io_context& no_runtime() {
    raise(errc::invalid_argument, "cofab::within needs a runtime's timers: create a runtime on this io_context first");
  }

  [[nodiscard]] const std::shared_ptr<loop>& hosted() const noexcept { return loop_; }
  [[nodiscard]] asio::io_context& io() const noexcept { return io_; }
  [[nodiscard]] const asio::any_io_executor& executor() const noexcept { return executor_; }

  void schedule_turn() override {
    asio::post(io_, from_cache([this] {
                 if (yields_owed_ > 0) {
                   --yields_owed_;
                   return schedule_turn();
                 }
                 if (!loop_->inherited()) bind_to_process();
                 if (loop_->turn() > long_turn) yields_owed_ = yields_after_long_turn;
               }));
  }

  void wake_at(std::optional<time_point> when) override {
    // Waking early costs one turn, which is less than moving the timer every time.
    if (!timer_ || (when && armed_for_ && *armed_for_ <= *when) || (!when && !armed_for_)) return;
    armed_for_ = when;
    if (!when) return (void)timer_->cancel();
    timer_->expires_at(*when);
    timer_->async_wait(from_cache([this](const asio_code& cancelled) {
      if (cancelled) return;
      armed_for_.reset();
      timer_->cancel();  // This expiry may have been queued before the timer was set again.
      loop_->request_turn();
    }));
  }

  std::unique_ptr<descriptor_watch> watch(int fd, readiness awaited, poller& target) override {
    return std::make_unique<asio_watch>(io_, fd, awaited, target);
  }

  void post(std::function<void()> job) override { asio::post(io_, std::move(job)); }

  void take_over() override { forks_.value().take_over(); }
  void bind_to_process() noexcept override {
    if (forks_) forks_->claim();
  }

 private:
  void notify_fork(asio::execution_context::fork_event event) override {
    if (forks_ && event == asio::execution_context::fork_child) forks_->on_backend_renewed();
  }

  void shutdown() override {
    if (forks_) forks_->on_shutdown();
    loop_->shut_down();
    timer_.reset();
  }

  asio::io_context& io_;
  asio::any_io_executor executor_;
  std::shared_ptr<loop> loop_;
  std::optional<fork_guard> forks_;
  std::optional<asio::steady_timer> timer_;
  std::optional<time_point> armed_for_;
  int yields_owed_ = 0;
};

loop_service& service_of(loop& owner) {
  owner.require_own();
  driver* const runner = owner.runner();
  if (!runner) raise(errc::closed, "the io_context that this object ran on has been destroyed");
  return static_cast<loop_service&>(*runner);
}

[[noreturn]] void explain_start_failure(const asio_exception& failure) {
  const int code = failure.code().value();
  if (code == EMFILE || code == ENFILE || !COFAB_IO_URING) {
    raise(errc::out_of_resources, "the event loop could not start ({}): raise the limit on files (ulimit -n)",
          failure.what());
  }
  if (code == ENOMEM) {
    rlimit memlock{};
    ::getrlimit(RLIMIT_MEMLOCK, &memlock);
    raise(errc::io_uring_unavailable,
          "io_uring could not start ({}): some kernels count each ring's 1.6 MiB against memlock, which is {} KiB "
          "for all of this user's processes together; raise it (ulimit -l), or build cofab with -Dio_uring=disabled",
          failure.what(), memlock.rlim_cur / 1024);
  }
  raise(errc::io_uring_unavailable,
        "io_uring is denied here ({}): allow it (sysctl kernel.io_uring_disabled=0, or in a container a seccomp "
        "profile that permits io_uring_setup), or build cofab with -Dio_uring=disabled to run on epoll",
        failure.what());
}

}  // namespace

std::shared_ptr<loop> loop_for(asio::io_context& io, const time_point* virtual_clock) {
  asio::execution_context& context = io;
  if (has_loop(context)) {
    loop_of(context).require_own();
    return loop_of(context).shared_from_this();
  }
  fill_standard_descriptors();
  try {
    return asio::make_service<loop_service>(context, io, virtual_clock).hosted();
  } catch (const asio_exception& failure) {
    explain_start_failure(failure);
  }
}

bool has_loop(asio::execution_context& context) { return asio::has_service<loop_service>(context); }

loop& loop_of(asio::execution_context& context) { return *asio::use_service<loop_service>(context).hosted(); }

const asio::any_io_executor& executor_of(loop& owner) { return service_of(owner).executor(); }

asio::io_context::executor_type io_executor_of(loop& owner) { return service_of(owner).io().get_executor(); }

asio::any_io_executor executor_from_any_thread(loop& owner) {
  asio::any_io_executor home = asio::system_executor();
  owner.with_driver([&home](driver& runner) { home = static_cast<loop_service&>(runner).executor(); });
  return home;
}

std::error_code end_of_session() noexcept { return asio_code(asio::error::eof); }
std::error_code cancelled() noexcept { return asio_code(asio::error::operation_aborted); }

}  // namespace cofab::detail
