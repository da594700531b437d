#pragma once

#include <cofab/detail/pool_operations.hpp>
#include <cofab/runtime.hpp>

namespace cofab {

/// Blocks of one size, cut from one region: a shared, nullable handle that stays on its runtime's thread. A block is
/// a `region`. It may cross threads and outlive the pool, and goes back when its last handle or slice is dropped.
///
/// `remote()` gives a block a key of its own, and it then goes back only once that has been revoked. Lending a block to
/// a call needs neither.
class pool {
 public:
  using executor_type = asio::io_context::executor_type;

  pool() = default;
  /// Each block starts on a multiple of 64 bytes. It is zeroed at first, and each time it goes back if peers may
  /// read it.
  /// With `gpu`, the blocks are in that GPU's memory, and start on multiples of 256. Each goes back once the default
  /// stream has done the work that it held when the block was dropped. Throws cofab::error as `runtime::allocate` does,
  /// and errc::invalid_argument for a size or count of 0.
  pool(const runtime& on, std::size_t block_size, std::size_t count, access rights = access::local,
       std::optional<int> gpu = {});

  explicit operator bool() const noexcept { return core_ != nullptr; }
  [[nodiscard]] executor_type get_executor() const { return detail::io_executor_of(owner()); }

  /// Takes a block, waiting in turn if all are out.
  ///
  /// Completes with `(std::error_code, region)`. Cancelling ends it at once and loses no block.
  template <class Token = detail::default_token>
  auto async_acquire(Token&& token = {}) const {
    return detail::initiate<detail::acquire_operation, Token>(owner(), token, std::ref(owner()), core_);
  }

  /// A block, or a null region if none is free or others are waiting. Any thread may call this, and `available`.
  [[nodiscard]] region try_acquire() const;
  /// How many blocks are free.
  [[nodiscard]] std::size_t available() const;
  /// The region that the blocks are slices of. Revoking it revokes them all, and they are still handed out.
  [[nodiscard]] region memory() const;

 private:
  [[nodiscard]] detail::loop& owner() const;

  std::shared_ptr<detail::pool_core> core_;
};

}  // namespace cofab
