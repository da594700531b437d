#include "link/connected/connected_link.hpp"

#include <bit>
#include <cassert>

namespace cofab::detail {

using protocol::frame_header;
using protocol::receive_size;

connected_link::connected_link(loop& owner, std::shared_ptr<frame_pools> pools) noexcept
    : frame_link(owner, pools->traits),
      pools_(std::move(pools)),
      progress_(*this),
      retry_(*this),
      backstop_(owner, *this) {}

void connected_link::take_frames(frame_pool& base) {
  base_pool_ = &base;
  spare_ = base.take();
  receives_.fill(*pools_, base);
}

void connected_link::attach(std::unique_ptr<queue_pair> pair, bool accepting) noexcept {
  pair_ = std::move(pair);
  receiving_ = accepting;
}

void connected_link::start(std::span<const std::byte> data) {
  if (!receiving_) return pair_->start(*this, data);
  acceptance_.emplace(data.begin(), data.end());
  progress_soon();
}

void connected_link::close() noexcept {
  if (pair_) pair_->close();
  progress_.unlink();
  retry_.unlink();
  backstop_.stop();
  receives_.clear();
  sending_ = {};
  flow_.close();
  spare_ = {};
  open_ = {};
  pools_->trim(owner_.recently());
}

void connected_link::on_connected(std::span<const std::byte> data) {
  connected_ = receiving_ = true;
  progress_soon();
  events_->on_connected(data);
}

// Receiving

void connected_link::on_received(unsigned slot, std::size_t size) {
  std::span<const std::byte> records;
  try {
    protocol::reader in = receives_.take(slot, size);
    const frame_header header = frame_header::decode(in);
    records = flow_.receive(header, in.rest());
    if (header.returned.count != 0) peer_is_idle_ = header.returned.sizes == 0;
    if (!in.rest().empty()) pair_->stay_awake();
    receives_.note_traffic(std::max(in.rest().size(), records.size()));
  } catch (const protocol::violation& cause) {
    return events_->on_broken(errc::protocol_violation, cause.reason());
  } catch (const std::bad_alloc&) {
    return events_->on_broken(errc::out_of_resources, "out of memory");
  }
  events_->on_frame(records);
  if (!events_) return;
  progress_soon();  // Behind the session's own work, so that its frames carry the credits.
  report_room();
}

// Sending

std::span<std::byte> connected_link::begin_frame(std::size_t wanted) {
  assert((sealed_size_ != 0 || !open_) && wanted <= flow_.peer_frame_size() - frame_header::size);
  const bool next = next_in_line();
  if (const std::span<std::byte> buffer = next ? open_buffer(wanted) : std::span<std::byte>(); !buffer.empty())
    return buffer.subspan(frame_header::size);
  if (may_queue() || next) return flow_.begin_in_backlog();
  frame_wanted_ = true;
  return {};
}

// Takes the largest buffer that the peer's next receive holds, if that has room for `wanted` bytes of records.
std::span<std::byte> connected_link::open_buffer(std::size_t wanted) noexcept {
  const receive_size next = flow_.credits.next_size();
  std::size_t size = protocol::wide_frame_size;
  if (next == receive_size::wide) open_ = pools_->wide.try_take();
  if (!open_) {
    if (next != receive_size::base) open_ = pools_->medium.try_take();
    if (!open_) open_ = spare_ ? std::move(spare_) : base_pool().try_take();
    size = std::min(open_.size(), flow_.peer_frame_size());
  }
  if (size >= frame_header::size + wanted) return {open_.data(), size};
  recycle(std::move(open_));
  return {};
}

void connected_link::send_frame(std::size_t size) {
  records_since_tick_ = true;
  if (flow_.is_open_in_backlog()) {
    flow_.end_in_backlog(size);
    return send_backlog();
  }
  assert(sealed_size_ == 0 && frame_header::size + size <= open_.size());
  flow_.seal(open_.data(), size);
  sealed_size_ = frame_header::size + size;
  if (flow_.keeps_frames()) keep_open_frame(size);
  post_sealed();
}

// A buffer that is held comes back only with the peer's next frame. If both ends held their last buffers, neither could
// send that frame. So without a spare, the frame is copied.
void connected_link::keep_open_frame(std::size_t size) {
  if (!spare_) spare_ = base_pool().try_take();
  flow_.keep({open_.data() + frame_header::size, size}, spare_ ? open_.share() : frame_pool::frame());
}

bool connected_link::post_sealed() {
  if (sealed_size_ == 0) return true;
  if (!may_post()) return false;
  const auto slot = static_cast<unsigned>(std::countr_zero(free_sends_));
  const bool injected = sealed_size_ <= traits_.inject_size;
  if (injected ? !pair_->inject({open_.data(), sealed_size_})
               : !pair_->post_send({open_.data(), sealed_size_, open_.local_key()}, slot)) {
    blocked_ = blockage::frame;
    note_refusal();
    return false;
  }
  if (injected) {
    recycle(std::move(open_));
  } else {
    sending_[slot] = std::move(open_);
    free_sends_ &= ~(1U << slot);
  }
  if (std::exchange(sealed_size_, 0) > frame_header::size) pair_->stay_awake();
  ++counts_->frames_sent;
  return true;
}

void connected_link::send_backlog() {
  while (post_sealed() && flow_.has_part() && may_open()) {
    const std::span<std::byte> buffer = open_buffer(1);
    if (buffer.empty()) return;
    sealed_size_ = flow_.cut_part(buffer);
  }
}

// A receive cannot be taken back, so an idle peer gets rid of its large ones only if we use them up.
void connected_link::send_empty_frames() {
  while (may_post() && may_open() && flow_.credits.may_send_empty()) {
    const bool uses_up = receives_to_use_up_ != 0 && flow_.credits.holds_large_receives();
    if (!uses_up && !flow_.owes_frame()) return;
    open_ = spare_ ? std::move(spare_) : base_pool().try_take();
    if (!open_) return;
    if (uses_up) --receives_to_use_up_;
    flow_.seal(open_.data(), 0);
    sealed_size_ = frame_header::size;
    post_sealed();
  }
}

void connected_link::on_sent(unsigned slot) {
  recycle(std::move(sending_[slot]));
  free_sends_ |= 1U << slot;
  progress_soon();
  report_room();
}

void connected_link::recycle(frame_pool::frame used) noexcept {
  if (!spare_ && used.size() == base_pool().frame_size() && !used.is_shared()) spare_ = std::move(used);
}

// RMA

bool connected_link::note_posted(bool accepted) {
  if (accepted) {
    pair_->stay_awake();
    return true;
  }
  blocked_ = blockage::transfer;
  note_refusal();
  return false;
}

void connected_link::on_transferred(unsigned slot) {
  pair_->stay_awake();
  borrower_->on_transferred(slot);
}

// The end of a turn

void connected_link::progress() {
  if (!receiving_) return;
  retry_.unlink();
  const blockage first = std::exchange(blocked_, blockage::none);
  if (!receives_.post(*pair_, flow_.credits)) {
    note_refusal();
  } else if (acceptance_) {
    pair_->start(*this, *std::exchange(acceptance_, std::nullopt));
  }
  if (first == blockage::transfer) events_->on_writable();
  if (events_) report_room();
  if (!events_) return;
  send_empty_frames();
  if (!retry_.linked()) backstop_.stop();
}

void connected_link::report_room() {
  send_backlog();
  // Only what will succeed: otherwise each retry would cause the turn that brings the next.
  const bool frame_is_sure = may_queue() || next_in_line();
  if (!(post_wanted_ && may_post()) && !(frame_wanted_ && frame_is_sure)) return;
  post_wanted_ = frame_wanted_ = false;
  events_->on_writable();
}

void connected_link::note_refusal() {
  ++counts_->refused_posts;
  owner_.after_next_turn(retry_);
  backstop_.keep_trying();
}

void connected_link::tick() {
  flow_.tick();
  receives_to_use_up_ = std::exchange(records_since_tick_, false) ? 0 : receive_slots;
  receives_.tick();
  pools_->trim(owner_.recently());
}

std::size_t connected_link::bytes_held() const noexcept {
  std::size_t total = receives_.bytes_held() + spare_.size() + open_.size() + flow_.bytes_held();
  for (const frame_pool::frame& next : sending_) total += next.size();
  return total;
}

}  // namespace cofab::detail
