#pragma once

#include <functional>

#include <cofab/detail/initiate.hpp>
#include <cofab/rpc/codec.hpp>

namespace cofab::rpc::detail {

/// A completion handler that keeps its owner alive, and calls `function(owner, results...)`. One that is destroyed
/// without having run means that the io_context is going, so the owner is told to `abandon` the operations it holds.
template <class Owner, class Function>
class continuation {
 public:
  using cancellation_slot_type = asio::cancellation_slot;

  continuation(Owner& owner, Function function, cancellation_slot_type slot = {})
      : owner_(owner.shared_from_this()), function_(std::move(function)), slot_(slot) {}
  continuation(continuation&&) noexcept = default;
  continuation& operator=(continuation&&) = delete;
  ~continuation() {
    if (owner_) owner_->abandon();
  }

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return slot_; }

  template <class... Results>
  void operator()(Results... results) {
    const std::shared_ptr<Owner> owner = std::move(owner_);
    std::invoke(function_, *owner, std::move(results)...);
  }

 private:
  std::shared_ptr<Owner> owner_;
  Function function_;
  cancellation_slot_type slot_;
};

}  // namespace cofab::rpc::detail
