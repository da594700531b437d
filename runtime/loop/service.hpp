#pragma once

#include <memory>

#include <cofab/detail/loop_service.hpp>
#include <cofab/detail/timer.hpp>
#include <cofab/options.hpp>

namespace cofab::detail {

/// The io_context's loop, made on first use, and `virtual_clock` counts only then. Throws cofab::error if it cannot be
/// of the kind that is wanted.
std::shared_ptr<loop> loop_for(asio::io_context& io, const time_point* virtual_clock = nullptr,
                               std::optional<event_loop_kind> wanted = {});

}  // namespace cofab::detail
