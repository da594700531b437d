#include "fabric/shared_endpoint.hpp"

#include <thread>

#include "fabric/packet_port.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr std::size_t receives_per_context = 128;
constexpr std::size_t most_transmits = 2048;
constexpr std::size_t least_pool_depth = 16;
constexpr std::size_t most_pool_depth = 256;
// Removing an address drops the provider's connection to it, and with that the first packets of a session that the
// peer is just then opening. So only those that have been idle longest go.
constexpr std::size_t most_idle_addresses = 1024;
constexpr int scalable_context_bits = 8;
constexpr auto longest_settling = std::chrono::milliseconds(20);
constexpr auto settling_pause = std::chrono::microseconds(200);

}  // namespace

shared_endpoint::shared_endpoint(std::shared_ptr<nic> on, fi_info& info, endpoint_shape shape,
                                 std::shared_ptr<registry> memory)
    : nic_(std::move(on)),
      memory_(std::move(memory)),
      shape_(shape),
      buffer_size_(std::min(nic_->row().packet_size, info.ep_attr->max_msg_size)),
      transmit_size_(std::min(info.tx_attr->size, most_transmits)),
      // A plain endpoint needs them too, to reach a peer's scalable one.
      context_bits_(nic_->row().scalable && info.domain_attr->max_ep_rx_ctx > 1 ? scalable_context_bits : 0),
      errors_(*nic_),
      homes_(shape.senders) {
  if (nic_->row().pinned_per_entry != 0) shrink_providers_pools(info);
  addresses_ = open_address_table(*nic_, context_bits_);
  info.tx_attr->size = transmit_size_;
  info.ep_attr->tx_ctx_cnt = shape.senders;
  info.ep_attr->rx_ctx_cnt = shape.receivers;
  if (shape.scalable) {
    open_scalable(info);
  } else {
    endpoint_ = open_plain_endpoint(*nic_, info, *addresses_, *open_queue(true), errors_);
  }

  for (std::size_t member = 0; member < shape.receivers; ++member) {
    for (packet_buffer& buffer : add_buffers(std::min(receives_per_context, info.rx_attr->size))) {
      buffer.receives = true;
      if (!post_receive(contexts_of(member).receive, buffer, buffer_size_)) check(-FI_ENOBUFS, "fi_recvmsg");
    }
  }
}

shared_endpoint::~shared_endpoint() {
  if ((nic_->info().domain_attr->mr_mode & FI_MR_ENDPOINT) == 0) return;
  for (slab& next : slabs_) next.region.reset();  // They are bound to the endpoint, and would keep it open.
}

void shared_endpoint::close(std::shared_ptr<shared_endpoint> last) {
  if (!last->nic_->row().closing_may_never_end || last->made_in_.inherited()) return;
  const auto given_up = std::chrono::steady_clock::now() + longest_settling;
  while (!last->settle() && std::chrono::steady_clock::now() < given_up) std::this_thread::sleep_for(settling_pause);
  static std::mutex mutex;
  static auto& unsettled = *new std::list<std::shared_ptr<shared_endpoint>>;  // Closing them at exit would hang it.
  const std::scoped_lock lock(mutex);
  unsettled.push_back(std::move(last));
  unsettled.remove_if([](const auto& next) { return next->settle(); });
}

// Returns whether its last send has ended. No runtime uses it any more.
bool shared_endpoint::settle() {
  fid_cq* const queue = queues_.front().queue.get();
  const auto note = [this](void* context) {
    if (context && !static_cast<packet_buffer::posted*>(context)->of->receives) --abandoned_;
  };
  while (abandoned_ != 0) {
    fi_cq_msg_entry entry{};
    fi_cq_err_entry failed{};
    const bool succeeded = fi_cq_read(queue, &entry, 1) > 0;
    if (!succeeded && fi_cq_readerr(queue, &failed, 0) <= 0) return false;
    note(succeeded ? entry.op_context : failed.op_context);
  }
  return true;
}

// Unless max_pinned_bytes is tiny, an endpoint starts with about a thirty-second of it at most.
void shared_endpoint::shrink_providers_pools(fi_info& info) {
  const std::size_t each = nic_->row().pinned_per_entry;
  const std::size_t depth =
      std::clamp(memory_->most_pinned_bytes() / 32 / ((2 * each) + buffer_size_), least_pool_depth, most_pool_depth);
  transmit_size_ = std::min(transmit_size_, depth);
  info.rx_attr->size = std::min(info.rx_attr->size, depth);
  providers_packets_ = memory_->reserve(pinned_by_provider(nic_->row(), transmit_size_ + info.rx_attr->size));
}

fid_cq* shared_endpoint::open_queue(bool may_wait) {
  return queues_.emplace_back(*nic_, transmit_size_ + receives_per_context, may_wait).queue.get();
}

void shared_endpoint::open_scalable(fi_info& info) {
  endpoint_ =
      open<fid_ep>("fi_scalable_ep", [&](auto out) { return fi_scalable_ep(nic_->handle(), &info, out, nullptr); });
  check(fi_scalable_ep_bind(endpoint_.get(), &addresses_->fid, 0), "fi_scalable_ep_bind");
  // On a shared queue's fd, every runtime would wake for each one's packets.
  const bool shares = shape_.receivers != shape_.senders;
  for (int index = 0; std::cmp_less(index, shape_.senders); ++index) {
    fid_cq* const queue = open_queue(!shares);
    transmit_.push_back(open<fid_ep>(
        "fi_tx_context", [&](auto out) { return fi_tx_context(endpoint_.get(), index, nullptr, out, nullptr); }));
    check(fi_ep_bind(transmit_.back().get(), &queue->fid, FI_TRANSMIT), "fi_ep_bind");
    check(fi_enable(transmit_.back().get()), "fi_enable");
  }
  for (int index = 0; std::cmp_less(index, shape_.receivers); ++index) {
    fid_cq* const queue = shares ? open_queue(false) : queues_[receive_.size()].queue.get();
    receive_.push_back(open<fid_ep>(
        "fi_rx_context", [&](auto out) { return fi_rx_context(endpoint_.get(), index, nullptr, out, nullptr); }));
    check(fi_ep_bind(receive_.back().get(), &queue->fid, FI_RECV), "fi_ep_bind");
    check(fi_enable(receive_.back().get()), "fi_enable");
  }
  check(fi_enable(endpoint_.get()), "fi_enable");
}

shared_endpoint::contexts shared_endpoint::contexts_of(std::size_t member) const noexcept {
  if (!shape_.scalable)
    return {endpoint_.get(), endpoint_.get(), queues_[0].queue.get(), nullptr, queues_[0].wait_fd, 0};
  const bool shares = shape_.receivers != shape_.senders;
  const std::size_t receiver = shares ? 0 : member;
  return {transmit_[member].get(),     receive_[receiver].get(),
          queues_[member].queue.get(), shares ? queues_.back().queue.get() : nullptr,
          queues_[member].wait_fd,     static_cast<std::uint8_t>(receiver)};
}

std::span<packet_buffer> shared_endpoint::add_buffers(std::size_t count) {
  slab made{nic_->row().pinned_per_entry != 0 ? memory_->reserve(count * buffer_size_) : budget::ticket(),
            mapping(count * buffer_size_), std::vector<packet_buffer>(count), nullptr};
  const std::span<std::byte> memory = made.memory.bytes();
  const int modes = nic_->info().domain_attr->mr_mode;
  if ((modes & FI_MR_LOCAL) != 0) {
    made.region = open<fid_mr>("fi_mr_reg", [&](auto out) {
      return fi_mr_reg(nic_->handle(), memory.data(), memory.size(), FI_SEND | FI_RECV, 0,
                       random_value<std::uint32_t>(), 0, out, nullptr);
    });
    if ((modes & FI_MR_ENDPOINT) != 0) {
      check(fi_mr_bind(made.region.get(), &endpoint_->fid, 0), "fi_mr_bind");
      check(fi_mr_enable(made.region.get()), "fi_mr_enable");
    }
  }
  for (std::size_t index = 0; index < count; ++index) {
    packet_buffer& buffer = made.buffers[index];
    buffer.context.of = &buffer;
    buffer.data = memory.data() + (index * buffer_size_);
    buffer.mr_desc = made.region ? fi_mr_desc(made.region.get()) : nullptr;
  }
  const std::scoped_lock lock(mutex_);
  return slabs_.emplace_back(std::move(made)).buffers;
}

bool shared_endpoint::post_receive(fid_ep* context, packet_buffer& buffer, std::size_t size) noexcept {
  const iovec room{buffer.data, size};
  const fi_msg message{&room, &buffer.mr_desc, 1, FI_ADDR_UNSPEC, &buffer.context, 0};
  return fi_recvmsg(context, &message, FI_COMPLETION) == 0;
}

fi_addr_t shared_endpoint::insert(std::span<const std::byte> address, const socket_address& host) {
  std::string native = native_address(*nic_, *endpoint_, address, host);
  const std::scoped_lock lock(mutex_);
  if (const auto known = by_address_.find(native); known != by_address_.end()) {
    known_peer& peer = peers_[known->second];
    if (peer.users++ == 0) idle_.erase(peer.idle_place);
    return known->second;
  }
  const fi_addr_t made = insert_address(*addresses_, native);
  by_address_.emplace(native, made);
  known_peer& peer = peers_[made];
  peer.address = std::move(native);
  ++peer.users;
  return made;
}

void shared_endpoint::release(fi_addr_t peer) noexcept {
  const std::scoped_lock lock(mutex_);
  known_peer& known = peers_.find(peer)->second;
  if (--known.users != 0) return;
  known.idle_place = idle_.insert(idle_.end(), peer);
  if (idle_.size() <= most_idle_addresses) return;
  if (nic_->row().loss_is_final) return (void)(crowded_ = true);
  by_address_.erase(peers_.extract(idle_.front()).mapped().address);
  fi_av_remove(addresses_.get(), &idle_.front(), 1, 0);
  idle_.pop_front();
}

fi_addr_t shared_endpoint::destination(fi_addr_t peer, std::uint8_t receive_context) const noexcept {
  return context_bits_ == 0 ? peer : fi_rx_addr(peer, receive_context, context_bits_);
}

void shared_endpoint::set_home(std::size_t member, std::shared_ptr<loop> owner, std::weak_ptr<packet_port> port) {
  const std::scoped_lock lock(mutex_);
  homes_[member] = {std::move(owner), std::move(port)};
}

void shared_endpoint::forward(std::size_t member, std::span<const std::byte> packet) {
  const std::scoped_lock lock(mutex_);
  if (member >= homes_.size() || !homes_[member].first) return;
  homes_[member].first->post(
      [port = homes_[member].second, copy = std::vector(packet.begin(), packet.end())]() mutable {
        if (const auto alive = port.lock()) alive->take_forwarded(std::move(copy));
      });
}

}  // namespace cofab::detail::fabric
