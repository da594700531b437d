// What one session uses to move GPU memory through the host's.
#pragma once

#include <list>

#include <cofab/detail/region_view.hpp>

#include "memory/staging_pool.hpp"
#include "paths/path_host.hpp"

namespace cofab::detail {

/// A session's blocks from one pool. Small portions share a block.
class staging_area {
  struct tenancy {
    std::shared_ptr<staging_block> block;
    std::shared_ptr<region_state> exposed{};  // Its revocation gives the block back.
    std::size_t used = 0;
    std::size_t spaces = 0;
    bool is_recent = true;  // Used since the last heartbeat.
  };

 public:
  /// Part of a block, which is taken until the last copy of this has gone.
  class space {
   public:
    space() = default;
    space(const space& other) noexcept : space(other.area_, other.in_, other.bytes_) {}
    space& operator=(space other) noexcept {
      std::swap(area_, other.area_);
      std::swap(in_, other.in_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~space();

    explicit operator bool() const noexcept { return in_ != nullptr; }
    [[nodiscard]] std::span<std::byte> bytes() const noexcept { return bytes_; }
    [[nodiscard]] const std::shared_ptr<staging_pages>& pages() const noexcept { return in_->block->pages; }
    /// The whole block, as NICs know it. Throws cofab::error.
    [[nodiscard]] const std::shared_ptr<region_state>& registered() const;

   private:
    friend class staging_area;
    space(staging_area* area, tenancy* in, std::span<std::byte> bytes) noexcept : area_(area), in_(in), bytes_(bytes) {
      if (in_) ++in_->spaces;
    }

    staging_area* area_ = nullptr;
    tenancy* in_ = nullptr;
    std::span<std::byte> bytes_;
  };

  /// The place in line of one who takes spaces. It is kept by asking in each pump.
  class turn : public list_node {
    friend class staging_area;
    std::uint64_t asked_in_ = 0;
  };

  staging_area(path_host& host, std::shared_ptr<staging_pool> pool, staging_pool::taker taker) noexcept
      : host_(host), pool_(std::move(pool)), taker_(std::move(taker)) {}
  staging_area(const staging_area&) = delete;
  staging_area& operator=(const staging_area&) = delete;
  ~staging_area() { pool_->leave(taker_); }

  /// Of at most a block. If it is empty, the session is woken when it is worth asking again. Throws cofab::error.
  space take(std::size_t size, turn& of);
  /// A refusal since the last pump does not keep our place in the pool's line: whoever asked may have gone.
  void begin_pump() noexcept {
    ++pumps_;
    was_refused_ = false;
  }
  /// For the end of each pump. Blocks that peers reach are kept until others need them or `keeps` is false, since
  /// giving one back takes a revocation.
  void tidy(bool keeps);
  /// For each heartbeat: gives back the blocks that have gone unused since the last.
  void tick();
  [[nodiscard]] bool contended() const { return pool_->contended(); }

 private:
  tenancy* add_block();

  path_host& host_;
  std::shared_ptr<staging_pool> pool_;
  staging_pool::taker taker_;
  std::list<tenancy> blocks_;
  list<turn> line_;
  std::uint64_t pumps_ = 0;
  bool was_refused_ = false;  // Since it was last tidied.
};

struct staging {
  staging(path_host& of, const staging_pools& pools)
      : host(of),
        wake(std::make_shared<remote_wake>(of.owner, [&of] { of.wake(); })),
        own(of, pools.own, wake),
        lent(of, pools.lent, wake) {}
  staging(const staging&) = delete;
  staging& operator=(const staging&) = delete;
  ~staging() { wake->close(); }

  path_host& host;
  const std::shared_ptr<remote_wake> wake;
  staging_area own;
  staging_area lent;
};

/// Tasks that have been given to GPUs, each with the space that it uses. The session is woken as each ends. Destroying
/// this blocks until those that have begun are over.
class gpu_copies {
 public:
  explicit gpu_copies(staging& of) noexcept : staging_(of) {}
  gpu_copies(const gpu_copies&) = delete;
  gpu_copies& operator=(const gpu_copies&) = delete;
  ~gpu_copies() { finish_now(); }

  /// Adds a piece to the task for its GPU, which is not started until `submit`.
  const std::shared_ptr<gpu_task>& add(gpu& on, gpu_task::kind what, const staging_area::space& through,
                                       const gpu_task::piece& next);
  void submit();
  /// Does nothing with a null task.
  void start(std::shared_ptr<gpu_task> task);

  [[nodiscard]] bool busy() noexcept;
  /// The first failure that `busy` has seen, but for our own withdrawals.
  [[nodiscard]] std::error_code failure() const noexcept { return failure_; }
  void withdraw() noexcept;
  /// Withdraws them, and blocks until the rest are over.
  void finish_now() noexcept;

 private:
  struct entry {
    std::shared_ptr<gpu_task> task;
    staging_area::space through;
    bool submitted = false;
  };

  staging& staging_;
  std::vector<entry> tasks_;
  std::error_code failure_;
};

}  // namespace cofab::detail
