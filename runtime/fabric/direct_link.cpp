#include "fabric/direct_link.hpp"

#include "fabric/rma_message.hpp"
#include "link/interfaces.hpp"
#include "protocol/handshake.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {

direct_link::direct_link(loop& owner, duration spin, std::shared_ptr<rail_device> device,
                         std::shared_ptr<registry> memory, const side_route& route, std::jthread& opener)
    : rail_link(owner, device->on->traits()),
      poller(owner, spin),
      device_(std::move(device)),
      route_(route),
      opener_(opener),
      held_(std::make_shared<holder>(holder{device_, device_->endpoints.take(1), std::move(memory), {}, std::nullopt})),
      backstop_(owner, *this) {
  if (!held_->share) raise(errc::limit_reached, "{} has {} rails already", traits_.name, device_->endpoints.limit());
  held_->pinned = held_->memory->reserve(rail_endpoint::pinned_bytes(device_->on->row()));
}

void direct_link::close() noexcept {
  opening_.disown();
  unwatch();
  unlink();
  backstop_.stop();
  request_.reset();
  if (socket_) socket_->close();
  // The thread that opened it may not have let go yet.
  if (std::exchange(open_, nullptr)) held_->opened.reset();
  held_.reset();
}

void direct_link::fail(std::error_code code, std::string reason) {
  if (failure_) return;
  failure_ = code;
  reason_ = std::move(reason);
  wake();
}

// Opening

void direct_link::start(std::span<const std::byte> data) {
  opening_.run_after(
      opener_, owner(), [held = held_, local = route_.local] { held->opened.emplace(*held->device->on, local); },
      [this, ours = std::vector(data.begin(), data.end())](const auto& failure) { on_opened(failure, ours); });
}

void direct_link::on_opened(const std::exception_ptr& failure, std::vector<std::byte> data) {
  try {
    if (failure) std::rethrow_exception(failure);
    open_ = &held_->opened.value();  // NOLINT(bugprone-unchecked-optional-access): it did not throw
    if (open_->completions.wait_fd >= 0) watch(open_->completions.wait_fd);
    const protocol::introduction ours{.fabric = device_->on->wire_name(),
                                      .address = told_address(*device_->on, *open_->endpoint),
                                      .data = std::move(data)};
    side_socket::events& self = *this;
    if (!request_) {
      return socket_.emplace(owner(), self, side_socket::open(route_.peer.family(), route_.local))
          .dial(route_.peer, ours.encode());
    }
    auto& asked = static_cast<side_request&>(*request_);
    meet(asked.introduction);
    socket_.emplace(owner(), self, std::move(asked.socket)).begin_reading();
    socket_->send(protocol::introduce{ours.encode()});
  } catch (const std::exception& cause) {
    if (request_) request_->reject(protocol::server_handshake::refuse(protocol::refusal::busy).reply);
    fail(errc::fabric_failure, cause.what());
  }
}

void direct_link::meet(const protocol::introduction& other) {
  if (other.fabric != device_->on->wire_name()) raise(errc::incompatible_peer, "it is on {:?}", other.fabric);
  peer_ = insert_address(*open_->addresses, native_address(*device_->on, *open_->endpoint, other.address, route_.peer));
  wake();
}

// The socket

void direct_link::on_records(protocol::reader records) {
  if (peer_ != FI_ADDR_NOTAVAIL) return events_->on_frame(records.rest());
  using namespace protocol;
  parse_as<introduce, reject>(records, [this]<class Record>(const Record& record, std::uint8_t /*lane*/) {
    if (!events_ || peer_ != FI_ADDR_NOTAVAIL) throw violation("it spoke out of turn");
    if (std::same_as<Record, reject>) return events_->on_rejected(record.payload);
    const introduction other = introduction::decode(record.payload);
    try {
      meet(other);
    } catch (const error& failure) {
      return fail(failure.code(), failure.what());
    }
    events_->on_connected(other.data);
  });
}

void direct_link::on_ended(int code) {
  fail(errc::peer_lost, code == 0 ? connection_ended : std::generic_category().message(code));
}

bool direct_link::send_records(std::span<const std::byte> records) {
  if (peer_ == FI_ADDR_NOTAVAIL) return false;
  if (socket_) socket_->send_records(records);
  ++counts_->frames_sent;
  return true;
}

// RMA

bool direct_link::post_rma(const rma_post& post) {
  // A read that follows a silent write counts on seeing it.
  const bool overtakes = post.reading && posted_ != reported_ && place(posted_ - 1).slot == rma_post::silent;
  const bool full = posted_ - reported_ == rail_endpoint::most_posts(device_->on->row());
  post_wanted_ = failure_ || peer_ == FI_ADDR_NOTAVAIL || overtakes || full;
  if (post_wanted_) return false;
  posted& next = place(posted_) = {.slot = post.slot};
  rma_message message(post, peer_, &next);
  const ssize_t status = message.post_on(*open_->endpoint, FI_COMPLETION | (post.reading ? 0 : FI_DELIVERY_COMPLETE));
  if (status == 0) {
    ++posted_;
    stay_awake();
    return true;
  }
  if (status != -FI_EAGAIN) fail(errc::peer_lost, "posting failed with " + describe_failure(status));
  ++counts_->refused_posts;
  post_wanted_ = true;
  backstop_.keep_trying();
  return false;
}

bool direct_link::poll() {
  std::array<fi_cq_msg_entry, 32> entries;  // NOLINT(*-member-init): filled by the read
  fid_cq* const queue = open_ ? open_->completions.queue.get() : nullptr;
  const ssize_t count = queue ? fi_cq_read(queue, entries.data(), entries.size()) : 0;
  for (const fi_cq_msg_entry& entry : std::span(entries).first(static_cast<std::size_t>(std::max<ssize_t>(count, 0)))) {
    if (entry.op_context) static_cast<posted*>(entry.op_context)->done = true;
  }
  if (count < 0 && count != -FI_EAGAIN) {
    fi_cq_err_entry failed{};
    if (fi_cq_readerr(queue, &failed, 0) <= 0) failed.err = static_cast<int>(-count);
    fail(errc::peer_lost, "the provider reported " + describe_error(*device_->on, *queue, failed));
  }
  if (queue) open_->errors.drain(*queue);
  if (count > 0) backstop_.stop();
  while (events_ && reported_ != posted_ && place(reported_).done) {
    stay_awake();
    if (const unsigned slot = place(reported_++).slot; slot != rma_post::silent) transfers_->on_transferred(slot, 0);
  }
  if (events_ && failure_) {
    unwatch();
    std::exchange(events_, nullptr)->on_broken(failure_, reason_);
    if (socket_) socket_->close();
  }
  if (events_ && std::exchange(post_wanted_, false)) events_->on_writable();
  return count > 0;
}

// Without an fd, nothing tells of the packets with which the peer's provider introduces itself.
bool direct_link::may_sleep() {
  if (!events_ || !open_) return true;
  fid* queue = &open_->completions.queue->fid;
  if (watching() && fi_trywait(device_->on->fabric(), &queue, 1) == -FI_EAGAIN) return false;
  post_wanted_ || !watching() ? backstop_.keep_trying() : backstop_.stop();
  return true;
}

}  // namespace cofab::detail::fabric
