#pragma once

#include <rdma/fi_rma.h>

#include "link/rail_link.hpp"

namespace cofab::detail::fabric {

/// A post in libfabric's form.
class rma_message {
 public:
  rma_message(const rma_post& post, fi_addr_t peer, void* context) noexcept
      : post_(post), peer_(peer), context_(context) {
    for (std::size_t index = 0; index < post.local_count; ++index) {
      local_[index] = {post.local[index].data, post.local[index].size};
      mr_descs_[index] = post.local[index].local_key;
    }
    for (std::size_t index = 0; index < post.remote_count; ++index)
      remote_[index] = {post.remote[index].address, post.remote[index].size, post.remote[index].key};
  }

  ssize_t post_on(fid_ep& endpoint, std::uint64_t flags) noexcept {
    const fi_msg_rma message{local_.data(),  mr_descs_.data(),   post_.local_count, peer_,
                             remote_.data(), post_.remote_count, context_,          0};
    return post_.reading ? fi_readmsg(&endpoint, &message, flags) : fi_writemsg(&endpoint, &message, flags);
  }

 private:
  const rma_post& post_;
  fi_addr_t peer_;
  void* context_;
  std::array<iovec, rma_post::max_spans> local_{};
  std::array<void*, rma_post::max_spans> mr_descs_{};
  std::array<fi_rma_iov, rma_post::max_spans> remote_{};
};

}  // namespace cofab::detail::fabric
