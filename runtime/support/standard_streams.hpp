// A process may run with fds 0 to 2 closed, and the kernel then gives those numbers to whatever is opened next.
#pragma once

namespace cofab::detail {

/// Opens /dev/null on those that are closed, so that nobody's output goes into a session. Children still find them
/// closed.
void fill_standard_fds() noexcept;

/// False if fd 2 is closed, or seems to have been reused for something else.
[[nodiscard]] bool has_standard_error() noexcept;

}  // namespace cofab::detail
