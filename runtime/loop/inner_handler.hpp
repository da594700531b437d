#pragma once

#include <cofab/detail/initiate.hpp>

namespace cofab::detail {

/// The handler of an operation that is a step of another, `Outer`. It calls `function(outer, results...)`. If it is
/// destroyed without having run, the io_context is going, and it destroys the outer operation too.
template <class Outer, class Function>
class inner_handler {
 public:
  using cancellation_slot_type = asio::cancellation_slot;

  inner_handler(Outer& outer, cancellation_slot_type slot, Function function)
      : outer_(&outer), slot_(slot), function_(std::move(function)) {}

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return slot_; }

  template <class... Results>
  void operator()(Results... results) {
    function_(*outer_.release(), std::move(results)...);
  }

 private:
  struct discard {
    void operator()(operation* op) const noexcept { op->finish(*op, false); }
  };

  std::unique_ptr<Outer, discard> outer_;
  cancellation_slot_type slot_;
  Function function_;
};

}  // namespace cofab::detail
