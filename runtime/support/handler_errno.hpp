#pragma once

#include <system_error>

namespace cofab::detail {

/// Of an errno that an RPC handler threw. Being apart from the caller's own, it is never taken for a cancellation.
const std::error_category& handler_errno_category() noexcept;

}  // namespace cofab::detail
