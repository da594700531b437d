// What a launcher, such as mpirun, srun or torchrun, knows of this job.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "support/settings.hpp"

namespace cofab::detail::launcher {

/// How the ranks hear of each other.
enum class channel : std::uint8_t {
  pmix,
  pmi,      ///< Version 1, on the socket that MPICH's mpiexec gives each process.
  meeting,  ///< The launcher has no channel, so the ranks dial rank 0.
};

struct meeting_place {
  std::string name;  // Tells this job from another that has the port.
  std::string host;
  std::uint16_t port = 0;
};

struct job {
  channel by = channel::meeting;
  unsigned rank = 0;
  unsigned size = 1;
  bool on_one_host = false;
  bool by_torchrun = false;
  int pmi_socket = -1;
  meeting_place place{};
};

/// From the variables of the innermost launcher, if any. Of a job under PMIx they give only the channel, and `pmix_job`
/// asks for the rest. Throws errc::invalid_argument.
std::optional<job> innermost_job();
job pmix_job();

/// Each gives every rank's word, in order. A word has no spaces. They block until all ranks have called them, or for
/// `patience`, and throw cofab::error.
std::vector<std::string> exchange_by_pmix(const std::string& word, std::chrono::milliseconds patience);
std::vector<std::string> exchange_by_pmi(const job& ranks, const std::string& word, std::chrono::milliseconds patience);
std::vector<std::string> exchange_by_meeting(const job& ranks, const std::string& word,
                                             std::chrono::milliseconds patience, const settings& config);

[[noreturn]] void refuse_missing_ranks(std::chrono::milliseconds patience);

/// The first name in one of Slurm's lists, such as "gpu[07-09,12],cpu3".
std::string first_host_of(std::string_view list);

}  // namespace cofab::detail::launcher
