// Error codes beyond those of `errc`, each of which equals one of those.
#pragma once

#include <system_error>

namespace cofab::detail {

/// Of an errno that an RPC handler threw. Being apart from the caller's own, it is never taken for a cancellation.
const std::error_category& handler_errno_category() noexcept;

/// Equals errc::invalid_argument, and its text says what to do instead.
std::error_code slice_not_revocable() noexcept;

}  // namespace cofab::detail
