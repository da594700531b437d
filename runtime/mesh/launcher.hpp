// What a launcher, such as mpirun or srun, knows of this job.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace cofab::detail::launcher {

struct job {
  unsigned rank;
  unsigned size;
  bool on_one_host;
};

[[noreturn]] void refuse_missing_ranks(std::chrono::milliseconds patience);

/// These two ask PMIx, and throw cofab::error.
job this_job();
/// Every rank's address, in order. Blocks until all have called it, or for `patience`.
std::vector<std::string> exchange(const std::string& own_address, std::chrono::milliseconds patience);

}  // namespace cofab::detail::launcher
