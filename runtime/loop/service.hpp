#pragma once

#include <memory>

#include <cofab/detail/asio.hpp>
#include <cofab/detail/timer.hpp>

namespace cofab::detail {

/// The io_context's loop, made on first use. Throws errc::io_uring_unavailable. `virtual_clock` counts only then.
std::shared_ptr<loop> loop_for(asio::io_context& io, const time_point* virtual_clock = nullptr);

}  // namespace cofab::detail
