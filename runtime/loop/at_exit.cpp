#include "loop/at_exit.hpp"

#include <pthread.h>

#include <cstdlib>
#include <future>

#include "loop/loop.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

class loops_of_process {
 public:
  static loops_of_process& only() {
    static auto& instance = *new loops_of_process;  // Loops may outlive every static object.
    return instance;
  }

  void note(loop& running) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const entry& next) { return next.known.expired() || next.address == &running; });
    entries_.push_back({running.weak_from_this(), &running, life_of_this_thread()});
  }

 private:
  struct entry {
    std::weak_ptr<loop> known;
    const loop* address;
    std::weak_ptr<void> thread;
  };

  /// A loop that another thread runs, which is asked to deliver by itself.
  struct request {
    std::shared_ptr<loop> asked;
    std::future<void> begun;
    std::future<void> finished;
  };

  loops_of_process() {
    const auto unlock = [] { only().mutex_.unlock(); };
    ::pthread_atfork([] { only().mutex_.lock(); }, unlock, unlock);
    (void)std::atexit([] { only().deliver_all(); });
  }

  static request ask(const std::shared_ptr<loop>& other) {
    const auto steps = std::make_shared<std::array<std::promise<void>, 2>>();
    request made{other, (*steps)[0].get_future(), (*steps)[1].get_future()};
    other->post([other, steps] {
      (*steps)[0].set_value();
      other->deliver_and_stop();
      (*steps)[1].set_value();
    });
    return made;
  }

  void deliver_all() {
    std::vector<std::shared_ptr<loop>> ours;
    std::vector<request> requests;
    {
      const std::scoped_lock lock(mutex_);
      for (const entry& next : entries_) {
        const std::shared_ptr<loop> found = next.known.lock();
        if (!found || found->inherited() || found->open_sessions == 0) continue;
        next.thread.expired() ? ours.push_back(found) : requests.push_back(ask(found));
      }
    }
    for (const std::shared_ptr<loop>& next : ours) next->deliver_and_stop();
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (const request& next : requests) {
      if (next.begun.wait_until(limit) == std::future_status::ready) {
        next.finished.wait();
      } else {
        log(log_level::warning,
            "what {} sessions had sent may be lost: exit was called while their thread was not running their loop",
            next.asked->open_sessions.load());
      }
    }
  }

  std::mutex mutex_;
  std::vector<entry> entries_;
};

}  // namespace

void deliver_at_exit(loop& running) { loops_of_process::only().note(running); }

}  // namespace cofab::detail
