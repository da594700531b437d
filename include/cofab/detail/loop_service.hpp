// How an io_context and its loop find each other.
#pragma once

#include <cofab/detail/asio.hpp>

#include <cofab/detail/handle.hpp>

namespace cofab::detail {

/// Throws errc::invalid_argument if the context has no runtime.
loop& loop_of(asio::execution_context& context);
bool has_loop(asio::execution_context& context);

/// Both throw errc::closed once the loop's io_context has been destroyed.
const asio::any_io_executor& executor_of(loop& owner);
asio::io_context::executor_type io_executor_of(loop& owner);
inline asio::io_context::executor_type io_executor_of(const handle& object, const char* kind) {
  return io_executor_of(object.on_any_thread(kind).owner());
}
/// Throws as those do, and errc::wrong_thread.
void require_usable(loop& owner);
/// The system executor once the loop's io_context has been destroyed.
asio::any_io_executor executor_from_any_thread(loop& owner);

}  // namespace cofab::detail
