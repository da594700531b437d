#include "loop/background_step.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <list>

#include "support/shared_library.hpp"

namespace cofab::detail {
namespace {

struct blocking_job {
  struct waiter {
    std::shared_ptr<loop> home;
    std::weak_ptr<background_step::sharing_continuation> then;
  };

  void perform() {
    try {
      result = work();
    } catch (...) {
      failure = std::current_exception();
    }
  }

  void report() const {
    for (const waiter& next : waiters) {
      next.home->post([then = next.then, thrown = failure, found = result] {
        if (const auto wanted = then.lock()) (*wanted)(thrown, found);
      });
    }
  }

  /// Returns whether any is left.
  bool forget_disowned() {
    std::erase_if(waiters, [](const waiter& next) { return next.then.expired(); });
    return !waiters.empty();
  }

  std::string name;
  std::function<std::any()> work;
  std::vector<waiter> waiters;
  std::exception_ptr failure{};
  std::any result{};
};

/// The program's signals must go to its own threads. They are blocked before the thread is made, since it inherits the
/// mask and could otherwise take one before it had blocked them itself.
std::jthread thread_without_signals(auto body) {
  sigset_t all{};
  sigset_t before{};
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](const sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<const sigset_t, decltype(restore)> restored(&before);
  return std::jthread(std::move(body));
}

/// Its threads end when they find nothing to do.
class blocking_jobs {
 public:
  /// Never destroyed, as its threads may outlive main. A forked child has none of those, and so gets a new one.
  static blocking_jobs& of_process() {
    static std::atomic<blocking_jobs*> current = nullptr;
    blocking_jobs* found = current;
    if (found && found->process_ == ::getpid()) return *found;
    stay_loaded();  // A thread may be stuck in the name service, so dlclose must not unmap its code.
    auto fresh = std::make_unique<blocking_jobs>();
    return current.compare_exchange_strong(found, fresh.get()) ? *fresh.release() : *found;
  }

  void add(blocking_job job) {
    const std::scoped_lock lock(mutex_);
    for (std::list<blocking_job>* const jobs : {&running_, &waiting_}) {
      const auto same = job.name.empty() ? jobs->end() : std::ranges::find(*jobs, job.name, &blocking_job::name);
      if (same == jobs->end()) continue;
      same->forget_disowned();
      return same->waiters.push_back(job.waiters.front());
    }
    if (threads_ < background_step::most_threads) {
      thread_without_signals([this] { work(); }).detach();
      ++threads_;
    }
    waiting_.push_back(std::move(job));
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (!waiting_.empty()) {
      const auto job = waiting_.begin();
      running_.splice(running_.end(), waiting_, job);
      if (job->forget_disowned()) {
        lock.unlock();
        job->perform();
        lock.lock();
      }
      std::list<blocking_job> done;
      done.splice(done.end(), running_, job);
      lock.unlock();
      done.front().report();
      done.clear();
      lock.lock();
    }
    --threads_;
  }

  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::list<blocking_job> waiting_;
  std::list<blocking_job> running_;
  std::size_t threads_ = 0;
};

std::function<std::any()> without_result(std::function<void()> work) {
  return [work = std::move(work)] {
    work();
    return std::any();
  };
}

background_step::sharing_continuation ignoring_result(background_step::continuation then) {
  return [then = std::move(then)](const std::exception_ptr& failure, const std::any& /*result*/) { then(failure); };
}

}  // namespace

void run_after(std::jthread& last, std::function<void()> work) {
  last = thread_without_signals([before = std::move(last), work = std::move(work)]() mutable {
    if (before.joinable()) before.join();
    work();
  });
}

void background_step::run(loop& owner, std::function<void()> work, continuation then) {
  share(owner, {}, without_result(std::move(work)), ignoring_result(std::move(then)));
}

void background_step::share(loop& owner, const std::string& name, std::function<std::any()> work,
                            sharing_continuation then) {
  then_ = std::make_shared<sharing_continuation>(std::move(then));
  blocking_jobs::of_process().add({name, std::move(work), {{owner.shared_from_this(), then_}}});
}

void background_step::run_after(std::jthread& last, loop& owner, std::function<void()> work, continuation then) {
  then_ = std::make_shared<sharing_continuation>(ignoring_result(std::move(then)));
  blocking_job job{{}, without_result(std::move(work)), {{owner.shared_from_this(), then_}}};
  detail::run_after(last, [job = std::move(job)]() mutable {
    job.perform();
    job.report();
  });
}

}  // namespace cofab::detail
