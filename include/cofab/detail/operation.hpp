// An asynchronous operation as the compiled runtime sees it: no Asio, and no handler type.
#pragma once

#include <cstdint>
#include <system_error>
#include <tuple>
#include <utility>

#include <cofab/detail/list.hpp>

namespace cofab::detail {

class loop;
class canceller;

/// The bits of asio::cancellation_type, and two terminal kinds of our own: after `abandon` the memory is going now, and
/// after `overdue` the grace has run out.
enum class cancellation : std::uint8_t { terminal = 1, partial = 2, total = 4, abandon = 9, overdue = 17 };

constexpr bool is_terminal(cancellation type) noexcept { return (static_cast<unsigned>(type) & 1U) != 0; }
/// Whether the operation must end within the call.
constexpr bool is_final(cancellation type) noexcept {
  return type == cancellation::abandon || type == cancellation::overdue;
}

struct operation : list_node {
  using signature = void(std::error_code);

  /// Frees the operation and then, if `invoke`, calls its handler.
  void (*finish)(operation&, bool invoke) = nullptr;
  /// Set by whatever holds the operation, for as long as it is pending.
  void (*cancel)(operation&, cancellation) = nullptr;
  /// Set by `complete_unclaimed`.
  void (*claim)(operation&) noexcept = nullptr;
  canceller* in_slot = nullptr;
  std::error_code result;

  /// The handler's arguments.
  std::tuple<std::error_code> take() noexcept { return {result}; }
};

/// A base of the operations that can do without a handler, in the frame of the coroutine that awaits them.
struct fits_in_frame {};

template <class T>
struct operation_with : operation {
  using signature = void(std::error_code, T);

  T value{};

  std::tuple<std::error_code, T> take() noexcept { return {result, std::move(value)}; }
};

/// Turns a result of cancellation into errc::timed_out.
void report_timeout(operation& op) noexcept;

/// Sits in a handler's cancellation slot. It and its operation may end in either order.
class canceller {
 public:
  /// How `within` cancels, so that tokens between it and the operation see errc::timed_out. Like
  /// `cancellation::abandon`, it is a whole value and not a bit, since `cancellation_type::all` has every bit.
  static constexpr unsigned by_deadline = 0x101;

  explicit canceller(operation& target) noexcept : target_(&target) { target.in_slot = this; }
  canceller(const canceller&) = delete;
  canceller& operator=(const canceller&) = delete;
  ~canceller() { detach(); }

  void detach() noexcept {
    if (target_ && timed_out_) report_timeout(*target_);
    if (target_) target_->in_slot = nullptr;
    target_ = nullptr;
  }
  /// The waiting coroutine is gone. A handler may refer to its frame, and so must be dropped and not called.
  [[nodiscard]] bool abandoned() const noexcept { return abandoned_; }

  template <class Type>
  void operator()(Type type) {
    const auto value = static_cast<unsigned>(type);
    const bool abandons = value == static_cast<unsigned>(cancellation::abandon);
    const bool is_ours = abandons || value == static_cast<unsigned>(cancellation::overdue);
    abandoned_ = abandoned_ || abandons;
    if (!target_ || !target_->cancel || (value & 7U) == 0) return;
    if (target_->claim && value == by_deadline) return;  // Its result came in time.
    timed_out_ = timed_out_ || value == by_deadline;
    target_->cancel(*target_, static_cast<cancellation>(is_ours ? value : value & 7U));
  }

 private:
  operation* target_;
  bool timed_out_ = false;
  bool abandoned_ = false;
};

/// Parts a finished operation from its cancellation slot. Returns whether its handler is still wanted.
inline bool leave_slot(operation& op) noexcept {
  canceller* const slot = op.in_slot;
  if (slot) slot->detach();
  return !slot || !slot->abandoned();
}

/// Takes the operation out of its list and queues its handler, which never runs inside this call.
void complete(loop& owner, operation& op, std::error_code result) noexcept;

/// For an operation that takes something, such as a message. It queues the handler with success, but the result stays
/// with its holder until `claim` moves it into the operation, just before the handler is called. Until then
/// `cancel` stays in force: the holder keeps the result and calls `complete`. So the loser of an `||` takes nothing.
void complete_unclaimed(loop& owner, operation& op, void (*claim)(operation&) noexcept) noexcept;

/// asio::error::eof and asio::error::operation_aborted, for code that does not include Asio.
std::error_code end_of_session() noexcept;
std::error_code cancelled() noexcept;

}  // namespace cofab::detail
