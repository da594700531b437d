#pragma once

namespace cofab::detail::fabric {

/// Undoes what loading libfabric does to a process, and turns its registration cache off. It runs before main(); a
/// later call does nothing, and serves to link it in.
void prepare_process() noexcept;

}  // namespace cofab::detail::fabric
