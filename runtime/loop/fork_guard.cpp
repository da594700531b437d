#include "loop/fork_guard.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <asio/posix/stream_descriptor.hpp>

#include "support/log.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {
namespace {

struct all_guards {
  static all_guards& of_process() {
    static auto& only = *new all_guards;  // An io_context may be static.
    return only;
  }

  std::mutex mutex;
  list<fork_guard> members;
};

std::atomic<bool>* map_shared_flag() {
  void* const page = ::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  return std::construct_at(static_cast<std::atomic<bool>*>(page), false);
}

// Asio does not give out its epoll set. It is the one from which an fd that Asio holds can be removed, and
// asking that of any other fd changes nothing.
int find_reactor(asio::io_context& io) {
  unique_fd opened(::eventfd(0, EFD_CLOEXEC));
  if (!opened) throw asio_exception(asio_code(errno, asio::error::get_system_category()));
  const int probe = opened.get();
  const asio::posix::basic_stream_descriptor<asio::io_context::executor_type> held(io, probe);
  opened.leak();
  const long limit = ::sysconf(_SC_OPEN_MAX);
  for (int candidate = 0; candidate < limit; ++candidate) {
    if (::epoll_ctl(candidate, EPOLL_CTL_DEL, probe, nullptr) == 0) return candidate;
  }
  return -1;
}

}  // namespace

void fork_guard::unmap::operator()(std::atomic<bool>* word) const noexcept { ::munmap(word, 1); }

fork_guard::fork_guard(asio::io_context& io, loop& guarded, kernel_side& rest)
    : io_(io), loop_(guarded), rest_(rest), reactor_(find_reactor(io)), claimed_(map_shared_flag()) {
  [[maybe_unused]] static const bool watching = (watch_forks(), true);
  const std::scoped_lock lock(all_guards::of_process().mutex);
  all_guards::of_process().members.push_back(*this);
}

void fork_guard::on_shutdown() noexcept {
  const std::scoped_lock lock(all_guards::of_process().mutex);
  unlink();
}

void fork_guard::watch_forks() noexcept {
  ::pthread_atfork(
      [] {
        all_guards::of_process().mutex.lock();
        for (fork_guard& next : all_guards::of_process().members) next.before_fork();
      },
      [] { all_guards::of_process().mutex.unlock(); },
      [] {
        for (fork_guard& next : all_guards::of_process().members) next.in_child();
        all_guards::of_process().mutex.unlock();
      });
}

// A notice is a handler that throws, or takes the loop over, when a child runs it. In the parent it does nothing. The
// child cannot post one, since Asio's lock may be held by a thread that the child does not have, so the parent posts it
// before the fork. It posts two: if another thread is running the io_context, that thread takes the first and waits in
// it, outside Asio's locks, until the fork is over. So the second is still queued for the child.
void fork_guard::before_fork() noexcept {
  has_forked_ = true;
  if (loop_.inherited() || notices_ == 2) return;
  try {
    for (; notices_ < 2; ++notices_) post_notice();
  } catch (const std::bad_alloc&) {
    return;  // The parent is safe without them.
  }
  const std::thread::id runner = runner_.load(std::memory_order_relaxed);
  if (runner == std::thread::id() || runner == std::this_thread::get_id()) return;
  // That thread may be in a long handler, or have left the io_context.
  const time_point limit = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  while (!runner_is_held_ && std::chrono::steady_clock::now() < limit) std::this_thread::yield();
}

void fork_guard::in_child() noexcept {
  // A grandchild has nothing more to leave, and the numbers may by now be those of other files.
  if (loop_.inherited()) return;
  loop_.set_inherited(true);
  refuses_run_ = true;
  if (reactor_ >= 0) blank_fd(std::exchange(reactor_, -1));
  rest_.leave_to_parent();
}

void fork_guard::post_notice() {
  asio::post(io_, [this] { on_notice(); });
}

void fork_guard::on_notice() {
  runner_is_held_ = true;
  {
    const std::scoped_lock lock(all_guards::of_process().mutex);
    runner_is_held_ = false;
    if (!refuses_run_ && (--notices_ != 0 || !loop_.inherited())) return;
  }
  if (refuses_run_) post_notice();  // For the next call of `run`.
  take_over();
}

void fork_guard::take_over() {
  if (!maker_leaves_it() || claimed_->exchange(true)) {
    raise(
        errc::process_changed,
        "this io_context and its runtimes belong to process {}, from which this one was forked: make new ones here. A "
        "child can take them over only on tcp, before they have run, and when its parent exits",
        maker_);
  }
  rest_.renew();
  maker_ = ::getpid();
  has_forked_ = false;
  made_in_.take_over();
  claimed_.reset(map_shared_flag());
  loop_.set_inherited(false);
  io_.notify_fork(asio::execution_context::fork_child);
}

void fork_guard::on_reactor_renewed() {
  refuses_run_ = false;
  if (!loop_.inherited()) reactor_ = find_reactor(io_);
}

// A daemon's parent may still be on its way out.
bool fork_guard::maker_leaves_it() const noexcept {
  const unique_fd maker(static_cast<int>(::syscall(SYS_pidfd_open, maker_, 0)));
  if (!maker) return errno == ESRCH;
  pollfd ended{maker.get(), POLLIN, 0};
  constexpr int step_ms = 10;
  for (int waited_ms = 0; waited_ms < 1000 && !*claimed_; waited_ms += step_ms) {
    if (::poll(&ended, 1, step_ms) > 0) return true;
  }
  return false;
}

}  // namespace cofab::detail
