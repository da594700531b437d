#pragma once

namespace cofab::detail::fabric {

/// Undoes what loading libfabric does to a process, and sets the variables that make it safe. It runs before main(); a
/// later call does nothing, and serves to link it in.
void prepare_process() noexcept;

}  // namespace cofab::detail::fabric
