#include "loop/fork_guard.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "support/log.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {
namespace {

// Asio has no way to put a handler first, nor to let go of a ring without using it. An explicit instantiation may name
// a private member.
template <class Name, auto Pointer>
struct asio_member {
  friend constexpr auto pointer_to(Name /*name*/) { return Pointer; }
};

struct scheduler_queue {
  friend constexpr auto pointer_to(scheduler_queue /*name*/);
};
template struct asio_member<scheduler_queue, &asio::detail::scheduler::op_queue_>;

struct scheduler_mutex {
  friend constexpr auto pointer_to(scheduler_mutex /*name*/);
};
template struct asio_member<scheduler_mutex, &asio::detail::scheduler::mutex_>;

#if COFAB_IO_URING
struct service_ring {
  friend constexpr auto pointer_to(service_ring /*name*/);
};
template struct asio_member<service_ring, &asio::detail::io_uring_service::ring_>;
#endif

template <class Name>
auto& member_of(auto& object) noexcept {
  return object.*pointer_to(Name());
}

::io_uring* ring_of([[maybe_unused]] asio::execution_context& context) {
#if COFAB_IO_URING
  return &member_of<service_ring>(asio::use_service<asio::detail::io_uring_service>(context));
#else
  return nullptr;
#endif
}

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

}  // namespace

void fork_guard::unmap::operator()(std::atomic<bool>* word) const noexcept { ::munmap(word, 1); }

fork_guard::fork_guard(asio::io_context& io, loop& guarded)
    : scheduler_operation(&on_first),
      ring_(ring_of(io)),
      scheduler_(asio::use_service<asio::detail::scheduler>(static_cast<asio::execution_context&>(io))),
      loop_(guarded),
      claimed_(map_shared_flag()) {
  [[maybe_unused]] static const bool watching = (watch_forks(), true);
  const std::scoped_lock lock(all_guards::of_process().mutex);
  all_guards::of_process().members.push_back(*this);
}

fork_guard::~fork_guard() {
  const std::scoped_lock lock(all_guards::of_process().mutex);
  unlink();
}

// The locks are held across the fork, so that no other thread is half way through changing a queue.
void fork_guard::watch_forks() noexcept {
  static constexpr auto unlock = [] {
    for (fork_guard& next : all_guards::of_process().members) member_of<scheduler_mutex>(next.scheduler_).unlock();
    all_guards::of_process().mutex.unlock();
  };
  ::pthread_atfork(
      [] {
        all_guards::of_process().mutex.lock();
        for (fork_guard& next : all_guards::of_process().members) member_of<scheduler_mutex>(next.scheduler_).lock();
      },
      unlock,
      [] {
        for (fork_guard& next : all_guards::of_process().members) next.on_fork();
        unlock();
      });
}

void fork_guard::on_fork() noexcept {
  loop_.set_inherited(true);
  shares_backend_ = true;
  *claimed_ ? ring_.leave() : ring_.set_aside();
  go_first();
}

void fork_guard::go_first() noexcept {
  if (std::exchange(queued_, true)) return;
  auto& queue = member_of<scheduler_queue>(scheduler_);
  asio::detail::op_queue<scheduler_operation> rest;
  rest.push(queue);
  queue.push(static_cast<scheduler_operation*>(this));
  queue.push(rest);
  scheduler_.work_started();
}

void fork_guard::on_first(void* scheduler, scheduler_operation* self, const asio_code& /*unused*/,
                          std::size_t /*unused*/) {
  auto& guard = static_cast<fork_guard&>(*self);
  guard.queued_ = false;
  try {
    if (scheduler && guard.loop_.inherited()) guard.take_over();
  } catch (const error&) {
    const std::scoped_lock lock(member_of<scheduler_mutex>(guard.scheduler_));
    if (guard.shares_backend_) guard.go_first();
    throw;
  }
}

void fork_guard::take_over() {
  if (!maker_leaves_it() || claimed_->exchange(true)) {
    leave_backend();
    raise(
        errc::process_changed,
        "this io_context and its runtimes belong to process {}, from which this one was forked: make new ones here. A "
        "child can take them over only on tcp, before they have run, and when its parent exits",
        maker_);
  }
  ring_.take_back();
  maker_ = ::getpid();
  made_in_.take_over();
  shares_backend_ = false;
  loop_.set_inherited(false);
  claimed_.reset(map_shared_flag());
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

void fork_guard::on_shutdown() noexcept { loop_.inherited() ? leave_backend() : claim(); }

void fork_guard::leave_backend() noexcept {
  if (shares_backend_) ring_.leave();
}

}  // namespace cofab::detail
