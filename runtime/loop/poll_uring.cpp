#include "loop/poll_uring.hpp"

#include <poll.h>
#include <sys/resource.h>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

// Some kernels count an io_uring against memlock. More completions than fit wait in the kernel.
constexpr unsigned uring_entries = 64;

/// Returns 0, or why not.
int set_up_uring(::io_uring& uring) noexcept {
  if (const int status = ::io_uring_queue_init(uring_entries, &uring, 0); status < 0) return -status;
  // A seccomp filter may allow an io_uring and deny its use, and a kernel before 5.5 drops completions.
  ::io_uring_prep_nop(::io_uring_get_sqe(&uring));
  int status = (uring.features & IORING_FEAT_NODROP) != 0 ? ::io_uring_submit_and_wait(&uring, 1) : -ENOSYS;
  // A child that held the uring would keep the fds that it polls open after this process had died.
  if (status >= 0) status = ::io_uring_ring_dontfork(&uring);
  if (status < 0) {
    ::io_uring_queue_exit(&uring);
    return -status;
  }
  ::io_uring_cq_advance(&uring, 1);
  return 0;
}

[[noreturn]] void explain_uring_failure(int code) {
  const std::string words = std::generic_category().message(code);
  if (code == EMFILE || code == ENFILE)
    raise(errc::out_of_resources, "the event loop could not start ({}): raise the limit on files (ulimit -n)", words);
  if (code == ENOMEM) {
    rlimit memlock{};
    ::getrlimit(RLIMIT_MEMLOCK, &memlock);
    raise(errc::io_uring_unavailable,
          "io_uring has no memory ({}): some kernels count each uring against memlock, which is {} KiB for all of this "
          "user's processes together; raise it (ulimit -l), or set COFAB_EVENT_LOOP=epoll",
          words, memlock.rlim_cur / 1024);
  }
  raise(errc::io_uring_unavailable,
        "io_uring is denied here ({}): allow it (sysctl kernel.io_uring_disabled=0, or a seccomp profile that permits "
        "io_uring_setup and io_uring_enter), or set COFAB_EVENT_LOOP=epoll",
        words);
}

}  // namespace

// One-shot on purpose: a multishot poll misses bytes that one progress call leaves in a socket.
class poll_uring::member final : public fd_watch, public list_node {
 public:
  member(poll_uring& uring, int watched, readiness awaited, poller& told)
      : fd(watched),
        events(awaited == readiness::readable ? POLLIN : POLLOUT),
        number(++uring.last_number_),
        target(told),
        owner(told.owner()),
        uring_(uring.shared_from_this()) {
    uring.members_.emplace(number, this);
  }
  ~member() override { uring_->withdraw(*this); }

  void arm() override {
    if (std::exchange(armed, true)) return;
    ++uring_->armed_;
    uring_->unsubmitted_.push_back(*this);
    owner.request_turn();
  }

  int fd;
  unsigned events;
  std::uint64_t number;
  poller& target;
  loop& owner;
  bool armed = false;

 private:
  std::shared_ptr<poll_uring> uring_;  // What a forked child inherits outlives the io_context.
};

int poll_uring::try_kernel() noexcept {
  ::io_uring trial{};
  const int code = set_up_uring(trial);
  if (code == 0) ::io_uring_queue_exit(&trial);
  return code;
}

void poll_uring::open() {
  ::io_uring fresh{};
  if (const int code = set_up_uring(fresh)) explain_uring_failure(code);
  uring_ = fresh;
  open_ = true;
}

void poll_uring::reopen() {
  const int old = fd();
  open();
  ::close(old);
}

poll_uring::~poll_uring() {
  if (open_) ::io_uring_queue_exit(&uring_);
}

std::unique_ptr<fd_watch> poll_uring::watch(int fd, readiness awaited, poller& target) {
  return std::make_unique<member>(*this, fd, awaited, target);
}

int poll_uring::enter() noexcept {
  int status = ::io_uring_submit(&uring_);
  if (status == -EBUSY) {  // Before Linux 5.19, completions that did not fit must be read first.
    collect_all();
    status = ::io_uring_submit(&uring_);
  }
  return status < 0 ? -status : 0;
}

void poll_uring::submit_all() {
  while (!unsubmitted_.empty() || ::io_uring_sq_ready(&uring_) != 0) {
    while (!unsubmitted_.empty() && ::io_uring_sq_space_left(&uring_) != 0) {
      const member& next = unsubmitted_.pop_front();
      ::io_uring_sqe* const entry = ::io_uring_get_sqe(&uring_);
      ::io_uring_prep_poll_add(entry, next.fd, next.events);
      entry->user_data = next.number;
    }
    if (const int code = enter()) explain_uring_failure(code);
  }
}

// Any result wakes the poller, which looks for itself and arms again. So does the end of the thread that armed it.
void poll_uring::collect_all() noexcept {
  for (::io_uring_cqe* next = nullptr; ::io_uring_peek_cqe(&uring_, &next) == 0;) {
    const auto found = members_.find(next->user_data);
    ::io_uring_cqe_seen(&uring_, next);
    if (found == members_.end()) continue;
    found->second->armed = false;
    --armed_;
    found->second->target.on_readable();
  }
}

void poll_uring::withdraw(member& leaving) noexcept {
  members_.erase(leaving.number);
  if (!leaving.armed) return;
  --armed_;
  if (!open_) return;
  if (armed_ == 0) leaving.owner.request_turn();  // To take down the wait that keeps run() going.
  if (leaving.linked()) return;
  // At once, because a poll keeps its file open.
  if (::io_uring_sqe* const entry = ::io_uring_get_sqe(&uring_)) {
    ::io_uring_prep_poll_remove(entry, leaving.number);
    entry->user_data = 0;
    enter();
  }
}

}  // namespace cofab::detail
