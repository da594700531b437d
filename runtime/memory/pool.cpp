#include <cofab/pool.hpp>

#include "loop/loop.hpp"
#include "memory/region_state.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab {
namespace detail {

class pool_core : public std::enable_shared_from_this<pool_core> {
 public:
  pool_core(region memory, std::size_t block_size, std::size_t stride) : whole(std::move(memory)), size_(block_size) {
    free_.reserve(whole.size() / stride);  // So that giving one back never allocates.
    for (std::size_t end = whole.size(); end != 0; end -= stride) free_.push_back(&whole.bytes()[end - stride]);
  }

  [[nodiscard]] loop& owner() const noexcept { return internals::view(whole).state->home(); }

  [[nodiscard]] std::size_t available() {
    const std::scoped_lock lock(mutex_);
    return free_.size();
  }

  region try_acquire() { return waiting_.empty() ? take(false) : region(); }

  void submit(acquire_operation& op) {
    waiting_.push_back(op);
    serve();
  }

  static void conclude(acquire_operation& op, std::error_code result) noexcept {
    op.stop();
    op.owner().complete(op, result);
  }

  const region whole;

 private:
  struct lease {
    explicit lease(std::shared_ptr<pool_core> from) noexcept : pool(std::move(from)) {}
    lease(const lease&) = delete;
    lease& operator=(const lease&) = delete;
    ~lease() {
      if (block) pool->give_back(block);
    }

    std::shared_ptr<pool_core> pool;
    std::byte* block = nullptr;
  };

  region take(bool waits) {
    const auto held = std::allocate_shared<lease>(cached_allocator<lease>(), shared_from_this());
    {
      const std::scoped_lock lock(mutex_);
      if (free_.empty()) {
        awaited_ = awaited_ || waits;
        return {};
      }
      held->block = free_.back();
      free_.pop_back();
    }
    region block;
    region_view& view = internals::view(block);
    view = {{held, internals::view(whole).state.get()}, {held->block, size_}};
    view.thread = nullptr;
    return block;
  }

  void serve() noexcept {
    while (!waiting_.empty()) {
      acquire_operation& op = waiting_.front();
      try {
        op.value = take(true);
        if (!op.value) return;
        conclude(op, {});
      } catch (const std::bad_alloc&) {
        conclude(op, errc::out_of_resources);
      }
    }
  }

  // On any thread.
  void give_back(std::byte* block) {
    {
      const std::scoped_lock lock(mutex_);
      free_.push_back(block);
      if (!std::exchange(awaited_, false)) return;
    }
    owner().post([self = shared_from_this()] { self->serve(); });
  }

  std::size_t size_;
  list<acquire_operation> waiting_;  // Only for the loop's thread.
  std::mutex mutex_;
  std::vector<std::byte*> free_;
  bool awaited_ = false;
};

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

pool::pool(const runtime& on, std::size_t block_size, std::size_t count, access rights) {
  constexpr std::size_t alignment = 64;
  if (block_size == 0 || count == 0) {
    detail::raise(errc::invalid_argument, "a pool cannot have {} blocks of {} bytes: make both at least 1", count,
                  block_size);
  }
  const std::size_t stride = (block_size + alignment - 1) / alignment * alignment;
  if (stride < block_size || count > SIZE_MAX / stride)
    detail::raise(errc::limit_reached, "{} blocks of {} bytes are more than memory can hold", count, block_size);
  core_ = std::make_shared<detail::pool_core>(on.allocate(stride * count, rights), block_size, stride);
}

detail::loop& pool::owner() const { return checked(core_).owner(); }
region pool::try_acquire() const { return checked(core_).try_acquire(); }
std::size_t pool::available() const { return checked(core_).available(); }
region pool::memory() const { return checked(core_).whole; }

}  // namespace cofab
