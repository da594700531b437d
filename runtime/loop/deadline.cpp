#include <cofab/detail/deadline.hpp>

#include <asio/experimental/channel_error.hpp>
#include <asio/multiple_exceptions.hpp>

#include "loop/loop.hpp"
#include "support/log.hpp"

namespace cofab::detail {

void report_timeout(operation& op) noexcept {
  if (op.result == cancelled()) op.result = errc::timed_out;
}

deadline::deadline(loop& on, const time_limit& limit) : timer(on) {
  require_thread(on);
  const auto* const delay = std::get_if<duration>(&limit);
  expire_at(delay ? on.now() + *delay : std::get<time_point>(limit));
  cancel = [](operation& op, cancellation type) {
    auto& self = static_cast<deadline&>(op);
    if (is_terminal(type) && !self.expired_) self.cancelled_first_ = true;
    self.signal.emit(static_cast<asio::cancellation_type>(type));
  };
}

void deadline::on_expiry() {
  if (owner().winding_down()) return;  // The signal may lead to the program's own code.
  expired_ = !cancelled_first_;
  signal.emit(expired_ ? static_cast<asio::cancellation_type>(canceller::by_deadline)
                       : asio::cancellation_type::terminal);
}

void deadline::translate(asio_code& outcome) const noexcept {
  if (expired_ &&
      (outcome == asio::error::operation_aborted || outcome == asio::experimental::error::channel_cancelled))
    outcome = errc::timed_out;
}

void deadline::translate(std::exception_ptr& outcome) const {
  if (!expired_ || !outcome) return;
  try {
    std::rethrow_exception(outcome);
  } catch (const asio_exception& failure) {
    asio_code code = failure.code();
    translate(code);
    if (code != failure.code()) outcome = std::make_exception_ptr(asio_exception(code));
  } catch (const asio::multiple_exceptions& several) {
    std::exception_ptr first = several.first_exception();
    translate(first);
    if (first != several.first_exception()) outcome = first;
  } catch (...) {  // NOLINT(bugprone-empty-catch): any other exception is the operation's own result
  }
}

}  // namespace cofab::detail
