#pragma once

#include "link/connected/connected_rail.hpp"
#include "link/transport.hpp"

namespace cofab::detail {

/// A transport whose links are over queue pairs. It has the frames, and a derived class makes the pairs.
class queue_pair_transport : public transport {
 public:
  queue_pair_transport(loop& owner, std::shared_ptr<registry> memory)
      : owner_(owner), memory_(std::move(memory)), pools_(memory_->nics()) {}

  link_ptr<frame_link> accept(std::unique_ptr<connection_request>& request) final {
    return accept_with(request, &frame_pools::small);
  }
  link_ptr<frame_link> dial(const dial_request& wanted) final { return dial_with(wanted, &frame_pools::small); }

  link_ptr<rail_link> accept_rail(std::unique_ptr<connection_request>& request, rail_frames size) final {
    return rail_over(accept_with(request, pool_for(size)));
  }
  link_ptr<rail_link> dial_rail(const dial_request& wanted, rail_frames size) final {
    return rail_over(dial_with(wanted, pool_for(size)));
  }

  /// The domain that `accept_pair` would put it on.
  [[nodiscard]] virtual std::uint32_t nic_of(const connection_request& /*request*/) { return 0; }
  /// As `accept` and `dial`.
  virtual std::unique_ptr<queue_pair> accept_pair(std::unique_ptr<connection_request>& request) = 0;
  virtual std::unique_ptr<queue_pair> dial_pair(const dial_request& wanted) = 0;

 protected:
  loop& owner_;

 private:
  using which_pool = frame_pool frame_pools::*;

  static which_pool pool_for(rail_frames size) noexcept {
    return size == rail_frames::small ? &frame_pools::for_rails : &frame_pools::medium;
  }

  // The frames are taken first, so that a client can still be told of a shortage.
  link_ptr<connected_link> accept_with(std::unique_ptr<connection_request>& request, which_pool base) {
    const std::shared_ptr<frame_pools>& pools = pools_of(nic_of(*request));
    auto made = make_link<connected_link>(owner_, pools);
    made->take_frames((*pools).*base);
    made->attach(accept_pair(request), true);
    return made;
  }

  link_ptr<connected_link> dial_with(const dial_request& wanted, which_pool base) {
    std::unique_ptr<queue_pair> pair = dial_pair(wanted);
    const std::shared_ptr<frame_pools>& pools = pools_of(pair->nic());
    auto made = make_link<connected_link>(owner_, pools);
    made->attach(std::move(pair), false);
    if (!wanted.isolated) made->take_frames((*pools).*base);
    return made;
  }

  link_ptr<rail_link> rail_over(link_ptr<connected_link> frames) {
    frame_pool& for_atomics = pools_of(frames->nic())->small;
    return make_link<connected_rail>(owner_, std::move(frames), for_atomics);
  }

  const std::shared_ptr<frame_pools>& pools_of(std::uint32_t nic) {
    if (!pools_[nic]) pools_[nic] = std::make_shared<frame_pools>(memory_, nic);
    return pools_[nic];
  }

  std::shared_ptr<registry> memory_;
  std::vector<std::shared_ptr<frame_pools>> pools_;
};

}  // namespace cofab::detail
