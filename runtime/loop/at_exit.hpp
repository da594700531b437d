#pragma once

namespace cofab::detail {

class loop;

/// Has `exit` deliver what the loop's sessions have accepted, unless its io_context is destroyed first. Call it on the
/// thread that runs the loop, and again whenever that is another.
void deliver_at_exit(loop& running);

}  // namespace cofab::detail
