#include <cofab/offload.hpp>

#include <asio/executor_work_guard.hpp>

#include <cofab/error.hpp>

#include "loop/loop.hpp"

namespace cofab::detail {

/// What the loop and the pool share of an operation. The pool touches the operation only while the stage is `running`.
class offload_operation::job final : public closable {
 public:
  /// Stands for the job in the pool's queue, which may drop it.
  class ticket {
   public:
    explicit ticket(std::shared_ptr<job> of) noexcept : job_(std::move(of)) {}
    ticket(ticket&&) noexcept = default;
    ticket& operator=(ticket&&) = delete;
    ~ticket() {
      if (job_) attend(std::move(job_), false);
    }
    void operator()() { attend(std::move(job_), true); }

   private:
    std::shared_ptr<job> job_;
  };

  explicit job(offload_operation& op) : op_(&op), home_(op.owner.shared_from_this()), work_(io_executor_of(op.owner)) {
    home_->add(*this);
  }

  void cancel(cancellation type) {
    if (leave_queue(stage::over)) return complete(*home_, release(), cancelled());
    if (is_terminal(type)) op_->stop.request_stop();
    if (type != cancellation::abandon) return;
    stage_.wait(stage::running);  // The caller's variables are about to go.
    complete(*home_, release(), cancelled());
  }

 private:
  enum class stage : std::uint32_t { queued, running, over };

  bool leave_queue(stage next) noexcept {
    stage expected = stage::queued;
    return stage_.compare_exchange_strong(expected, next);
  }

  /// On the pool's thread.
  static void attend(std::shared_ptr<job> self, bool runs) noexcept {
    if (!self->leave_queue(stage::running)) return;
    offload_operation& op = *self->running_;
    if (!runs) {
      op.result = errc::closed;
    } else if (op.due != time_point::max() && op.due <= std::chrono::steady_clock::now()) {
      op.result = errc::timed_out;
    } else {
      try {
        op.run(op);
      } catch (...) {
        op.thrown = std::current_exception();
      }
    }
    self->stage_ = stage::over;
    self->stage_.notify_one();
    const std::shared_ptr<loop> home = self->home_;
    home->post([self = std::move(self)] { self->resume(); });
  }

  // Straight from Asio's queue, since a turn of the loop would be a second trip through that.
  void resume() {
    if (!op_ || home_->winding_down()) return;
    offload_operation& op = release();
    op.finish(op, true);
  }

  offload_operation& release() noexcept {
    unlink();
    work_.reset();
    op_->cancel = nullptr;
    return *std::exchange(op_, nullptr);
  }

  // A function that is running needs its caller's variables, and no other thread may destroy those after it.
  void shut_down() noexcept override {
    if (leave_queue(stage::over) || stage_ == stage::over) return complete(*home_, release(), cancelled());
    static std::atomic<job*> newest = nullptr;
    older_ = newest.exchange(this);
    release().stop.request_stop();
  }

  offload_operation* op_;  // For the loop's thread. Null once it is no longer pending.
  offload_operation* const running_ = op_;
  const std::shared_ptr<loop> home_;
  asio::executor_work_guard<asio::io_context::executor_type> work_;
  std::atomic<stage> stage_ = stage::queued;
  job* older_ = nullptr;  // Of those that outlived their loops, so that a leak checker sees them all.
};

void offload_operation::start() noexcept {
  try {
    shared = std::allocate_shared<job>(cached_allocator<job>(), *this);
    cancel = [](operation& base, cancellation type) { static_cast<offload_operation&>(base).shared->cancel(type); };
    asio::post(pool, job::ticket(shared));
  } catch (const std::exception&) {
    if (!shared) complete(owner, *this, errc::out_of_resources);  // Otherwise the ticket has been dropped.
  }
}

std::exception_ptr offload_operation::exception() const {
  if (result == errc::closed)
    return std::make_exception_ptr(error(result, "the pool did not run the function, as it was stopped or destroyed"));
  return result ? std::make_exception_ptr(asio_exception(for_asio(result))) : thrown;
}

}  // namespace cofab::detail
