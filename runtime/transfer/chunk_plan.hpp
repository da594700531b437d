#pragma once

#include <vector>

#include "transfer/claims.hpp"

namespace cofab::detail {

/// The posts of one chunk. Neighbouring entries, of one job or of several, share a post as far as the provider allows.
class chunk_plan {
 public:
  struct limits {
    std::size_t bytes;
    std::size_t bytes_in_a_post;
    std::size_t posts;
  };

  struct part {
    transfer_job* job;
    transfer_job::position from;
    transfer_job::position to;
  };

  chunk_plan(const domain_traits& traits, const claims& claimed) noexcept : traits_(traits), claimed_(claimed) {}

  /// Plans from the front of the queue, as far as its regions are claimed, and changes no job. Throws cofab::error if
  /// the first job cannot go on.
  void make(list<transfer_job>& queue, nic_pair nics, const limits& most);

  std::vector<rma_post> posts;
  std::vector<part> parts;
  std::size_t bytes = 0;
  const protocol::descriptor* unclaimed = nullptr;  // What a plan with no parts stopped at.

 private:
  /// Returns whether all of the job fitted.
  bool add(transfer_job& job, nic_pair nics, const limits& most);
  bool append(const local_span& here, const remote_span& there) noexcept;

  const domain_traits& traits_;
  const claims& claimed_;
  std::size_t in_last_post_ = 0;
};

}  // namespace cofab::detail
