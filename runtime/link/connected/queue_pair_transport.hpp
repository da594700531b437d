#pragma once

#include "link/connected/connected_link.hpp"
#include "link/transport.hpp"

namespace cofab::detail {

/// A transport whose links are over queue pairs. It has the frames, and a derived class makes the pairs.
class queue_pair_transport : public transport {
 public:
  queue_pair_transport(loop& owner, std::shared_ptr<registry> memory)
      : owner_(owner), memory_(std::move(memory)), pools_(memory_->nics()) {}

  // The frames are taken first, so that a client can still be told of a shortage.
  link_ptr accept(std::unique_ptr<connection_request>& request, bool for_rail) final {
    auto made = make_link<connected_link>(owner_, pools_of(nic_of(*request)));
    made->take_frames(for_rail);
    made->attach(accept_pair(request), true);
    return made;
  }

  link_ptr dial(const dial_request& wanted) final {
    std::unique_ptr<queue_pair> pair = dial_pair(wanted);
    auto made = make_link<connected_link>(owner_, pools_of(pair->nic()));
    made->attach(std::move(pair), false);
    if (!wanted.isolated) made->take_frames(wanted.for_rail);
    return made;
  }

  /// The domain that `accept_pair` would put it on.
  [[nodiscard]] virtual std::uint32_t nic_of(const connection_request& /*request*/) { return 0; }
  /// As `accept` and `dial`.
  virtual std::unique_ptr<queue_pair> accept_pair(std::unique_ptr<connection_request>& request) = 0;
  virtual std::unique_ptr<queue_pair> dial_pair(const dial_request& wanted) = 0;

 protected:
  loop& owner_;

 private:
  const std::shared_ptr<frame_pools>& pools_of(std::uint32_t nic) {
    if (!pools_[nic]) pools_[nic] = std::make_shared<frame_pools>(memory_, nic);
    return pools_[nic];
  }

  std::shared_ptr<registry> memory_;
  std::vector<std::shared_ptr<frame_pools>> pools_;
};

}  // namespace cofab::detail
