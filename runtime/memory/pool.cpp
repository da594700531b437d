#include <cofab/pool.hpp>

#include <map>

#include "loop/loop.hpp"
#include "memory/block_lease.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace detail {

class pool_core : public std::enable_shared_from_this<pool_core> {
 public:
  pool_core(region memory, std::size_t block_size, std::size_t stride) : whole(std::move(memory)), size_(block_size) {
    if (const auto& described = internals::view(whole).state->descriptor()) is_readable_ = described->readable;
    free_.reserve(whole.size() / stride);  // So that giving one back never allocates.
    for (std::size_t end = whole.size(); end != 0; end -= stride) free_.push_back(&whole.bytes()[end - stride]);
  }

  [[nodiscard]] loop& owner() const noexcept { return internals::view(whole).state->home(); }

  [[nodiscard]] std::size_t available() {
    const std::scoped_lock lock(mutex_);
    return free_.size();
  }

  region try_acquire() { return has_waiters_ ? region() : take(false); }

  void submit(acquire_operation& op) {
    waiting_.push_back(op);
    has_waiters_ = true;
    serve();
  }

  static void conclude(acquire_operation& op, std::error_code result) noexcept {
    op.stop();
    op.owner().complete(op, result);
    op.pool->has_waiters_ = !op.pool->waiting_.empty();
  }

  /// On any thread, once no peer can reach the block.
  void give_back(std::byte* block) {
    gpu* const on = internals::view(whole).state->on_gpu();
    if (on) return give_back_on(*on, block);
    if (is_readable_) std::memset(block, 0, size_);
    put_back(block, {});
  }

  void return_after(std::byte* block, const gpu_events& events) {
    const std::scoped_lock lock(mutex_);
    std::ranges::copy(events, std::back_inserter(events_[block]));
  }

  const region whole;

 private:
  // Kernels that are queued may still use the block.
  void give_back_on(gpu& on, std::byte* block) {
    const auto task = std::make_shared<gpu_task>(on, is_readable_ ? gpu_task::kind::clear : gpu_task::kind::wait);
    task->add({block, nullptr, size_});
    std::unique_lock lock(mutex_);
    if (auto found = events_.extract(block)) task->after = std::move(found.mapped());
    lock.unlock();
    try {
      task->after.push_back(on.record(nullptr));
    } catch (const error& failure) {
      log(log_level::debug, "a block goes back without waiting for the default stream: {}", failure.what());
    }
    task->when_over([self = shared_from_this(), block, &done = *task] { self->put_back(block, done.result()); });
    on.submit(task);
  }

  /// A block that may still be in use, or was not cleared, is not used again.
  void put_back(std::byte* block, std::error_code failure) {
    {
      const std::scoped_lock lock(mutex_);
      failure ? void(failure_ = failure) : free_.push_back(block);
      if (!std::exchange(awaited_, false)) return;
    }
    owner().post([self = shared_from_this()] { self->serve(); });
  }

  [[nodiscard]] std::error_code failure() {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  region take(bool waits) {
    const auto held = std::allocate_shared<block_lease>(cached_allocator<block_lease>(), shared_from_this());
    {
      const std::scoped_lock lock(mutex_);
      if (free_.empty()) {
        awaited_ = awaited_ || waits;
        return {};
      }
      held->memory = {free_.back(), size_};
      free_.pop_back();
    }
    region block;
    region_view& view = internals::view(block);
    view = {{held, internals::view(whole).state.get()}, held->memory};
    view.block = held.get();
    return block;
  }

  void serve() noexcept {
    while (!waiting_.empty()) {
      acquire_operation& op = waiting_.front();
      try {
        op.value = take(true);
        if (!op.value && !failure()) return;
        conclude(op, op.value ? std::error_code() : failure());
      } catch (const std::bad_alloc&) {
        conclude(op, errc::out_of_resources);
      }
    }
  }

  std::size_t size_;
  bool is_readable_ = false;         // By peers, who must not see what a block's last user left.
  list<acquire_operation> waiting_;  // Only for the loop's thread.
  std::atomic<bool> has_waiters_ = false;
  std::mutex mutex_;
  std::vector<std::byte*> free_;
  bool awaited_ = false;
  std::error_code failure_;
  std::map<std::byte*, gpu_events> events_;  // By block.
};

block_lease::~block_lease() {
  if (!memory.empty() && !exposed_) pool_->give_back(memory.data());
}

const std::shared_ptr<region_state>& block_lease::exposed() {
  const std::scoped_lock lock(mutex_);
  if (exposed_) return exposed_;
  // The region's owner gives the block back in our place, but only if there is such a region.
  struct returner {
    ~returner() {
      if (pool) pool->give_back(block);
    }
    std::shared_ptr<pool_core> pool;
    std::byte* block = nullptr;
  };
  const auto owner = std::make_shared<returner>();
  exposed_ = internals::view(pool_->whole).state->expose_part(memory, owner);
  owner->block = memory.data();
  owner->pool = pool_;
  return exposed_;
}

void block_lease::return_after(const gpu_events& events) { pool_->return_after(memory.data(), events); }

bool block_lease::revoking() {
  const std::scoped_lock lock(mutex_);
  return exposed_ && exposed_->revoking();
}

void acquire_operation::start() noexcept {
  cancel = [](operation& base, cancellation /*type*/) { static_cast<acquire_operation&>(base).on_expiry(); };
  pool->submit(*this);
  try {
    if (cancel) expire_after(clamped(std::chrono::hours::max()));
  } catch (const std::bad_alloc&) {
    pool_core::conclude(*this, errc::out_of_resources);
  }
}

void acquire_operation::on_expiry() { pool_core::conclude(*this, cancelled()); }

}  // namespace detail

namespace {

detail::pool_core& checked(const std::shared_ptr<detail::pool_core>& core) {
  if (!core) detail::throw_null_handle("pool");
  return *core;
}

}  // namespace

pool::pool(const runtime& on, std::size_t block_size, std::size_t count, access rights, std::optional<int> gpu) {
  const std::size_t alignment = gpu ? 256 : 64;
  if (block_size == 0 || count == 0) {
    detail::raise(errc::invalid_argument, "a pool cannot have {} blocks of {} bytes: make both at least 1", count,
                  block_size);
  }
  const std::size_t stride = (block_size + alignment - 1) / alignment * alignment;
  if (stride < block_size || count > SIZE_MAX / stride)
    detail::raise(errc::limit_reached, "{} blocks of {} bytes are more than memory can hold", count, block_size);
  core_ = std::make_shared<detail::pool_core>(
      gpu ? on.allocate_on(*gpu, stride * count, rights) : on.allocate(stride * count, rights), block_size, stride);
}

detail::loop& pool::owner() const { return checked(core_).owner(); }
region pool::try_acquire() const { return checked(core_).try_acquire(); }
std::size_t pool::available() const { return checked(core_).available(); }
region pool::memory() const { return checked(core_).whole; }

}  // namespace cofab
