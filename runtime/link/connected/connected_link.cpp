#include "link/connected/connected_link.hpp"

#include <bit>
#include <cassert>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

using protocol::frame_header;
using protocol::receive_size;

constexpr std::size_t atomic_words_size = 24;
static_assert(transfer_slots * atomic_words_size <= protocol::small_frame_size);

}  // namespace

connected_link::connected_link(loop& owner, std::shared_ptr<frame_pools> pools) noexcept
    : link(owner, pools->traits), pools_(std::move(pools)), progress_(*this), retry_(*this), backstop_(owner, *this) {}

void connected_link::take_frames(bool for_rail) {
  frame_pool& base = for_rail ? pools_->for_rails : pools_->small;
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

void connected_link::learn_peer(std::uint32_t receives, std::size_t frame_size) noexcept {
  credits_.learn_peer_receives(receives);
  peer_frame_size_ = std::min(frame_size, protocol::medium_frame_size);
}

void connected_link::close() noexcept {
  if (pair_) pair_->close();
  progress_.unlink();
  retry_.unlink();
  backstop_.stop();
  receives_.clear();
  sending_ = {};
  for (frame_pool::frame* const held : {&spare_, &open_, &atomic_words_}) *held = {};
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
    credits_.frame_arrived(header.returned);
    if (header.returned.count != 0) peer_is_idle_ = header.returned.sizes == 0;
    if (!in.rest().empty()) pair_->stay_awake();
    records = receives_.join(in.rest(), header.continues);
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
  assert(sealed_size_ != 0 || !open_);
  const bool next = next_in_line();
  if (const std::span<std::byte> room = next ? open_frame(wanted) : std::span<std::byte>(); !room.empty()) return room;
  if (may_queue() || next) return backlog_.begin_frame().first(peer_frame_size_ - frame_header::size);
  frame_wanted_ = true;
  return {};
}

// Takes the largest frame that the next receive holds and that can be had.
std::span<std::byte> connected_link::open_frame(std::size_t wanted) noexcept {
  const receive_size next = credits_.next_size();
  std::size_t size = protocol::wide_frame_size;
  if (next == receive_size::wide) open_ = pools_->wide.try_take();
  if (!open_) {
    if (next != receive_size::base) open_ = pools_->medium.try_take();
    if (!open_) open_ = spare_ ? std::move(spare_) : base_pool().try_take();
    size = std::min(open_.size(), peer_frame_size_);
  }
  if (size > frame_header::size && size - frame_header::size >= wanted)
    return {open_.data() + frame_header::size, size - frame_header::size};
  recycle(std::move(open_));
  return {};
}

void connected_link::send_frame(std::size_t size) {
  records_since_tick_ = true;
  if (!backlog_.frame_is_open()) return send_open_frame(size, false);
  backlog_.end_frame(size);
  send_backlog();
}

void connected_link::send_open_frame(std::size_t size, bool continues) {
  sealed_size_ = frame_header::size + size;
  frame_header{credits_.spend(), continues}.encode(open_.data());
  post_sealed();
}

bool connected_link::post_sealed() {
  if (sealed_size_ == 0) return true;
  if (!may_post()) return false;
  const auto slot = static_cast<unsigned>(std::countr_zero(free_sends_));
  const bool injected = sealed_size_ <= traits_.inject_size;
  if (injected ? !pair_->inject({open_.data(), sealed_size_})
               : !pair_->post_send({open_.data(), sealed_size_, open_.descriptor()}, slot)) {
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
  sent_since_tick_ = true;
  heartbeat_wanted_ = false;
  return true;
}

void connected_link::send_backlog() {
  while (post_sealed() && !backlog_.empty() && may_open() && credits_.may_send_records()) {
    const std::span<std::byte> room = open_frame(1);
    if (room.empty()) return;
    const std::span<const std::byte> left = backlog_.front();
    const std::size_t size = std::min(room.size(), left.size());
    std::memcpy(room.data(), left.data(), size);
    backlog_.consume(size);
    send_open_frame(size, size != left.size());
  }
}

// A receive cannot be taken back, so an idle peer gets rid of its large ones only if we use them up.
void connected_link::send_empty_frames() {
  while (may_post() && may_open() && credits_.may_send_empty()) {
    const bool uses_up = receives_to_use_up_ != 0 && credits_.holds_large_receives();
    if (!heartbeat_wanted_ && !uses_up && !credits_.return_due()) return;
    open_ = spare_ ? std::move(spare_) : base_pool().try_take();
    if (!open_) return;
    if (uses_up) --receives_to_use_up_;
    send_open_frame(0, false);
  }
}

void connected_link::on_sent(unsigned slot) {
  recycle(std::move(sending_[slot]));
  free_sends_ |= 1U << slot;
  progress_soon();
  report_room();
}

void connected_link::recycle(frame_pool::frame used) noexcept {
  if (!spare_ && used.size() == base_pool().frame_size()) spare_ = std::move(used);
}

// RMA

bool connected_link::post_rma(const rma_post& post) {
  if (may_post()) return posted(pair_->post_rma(post));
  post_wanted_ = true;
  return false;
}

bool connected_link::post_atomic(const atomic_post& post) {
  if (!may_post()) {
    post_wanted_ = true;
    return false;
  }
  if (!atomic_words_) atomic_words_ = pools_->small.take();
  std::byte* const words = atomic_words_.data() + (post.slot * atomic_words_size);
  protocol::writer(words).put(post.operand, post.comparand);
  return posted(pair_->post_atomic(post, {words, atomic_words_size, atomic_words_.descriptor()}));
}

bool connected_link::posted(bool accepted) {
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
  std::uint64_t fetched = 0;
  if (atomic_words_) std::memcpy(&fetched, atomic_words_.data() + (slot * atomic_words_size) + 16, sizeof fetched);
  events_->on_transferred(slot, fetched);
}

// The end of a turn

void connected_link::progress() {
  if (!receiving_) return;
  retry_.unlink();
  const blockage first = std::exchange(blocked_, blockage::none);
  if (!receives_.post(*pair_, credits_)) {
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
  heartbeat_wanted_ = !std::exchange(sent_since_tick_, false);
  receives_to_use_up_ = std::exchange(records_since_tick_, false) ? 0 : receive_slots;
  receives_.tick();
  pools_->trim(owner_.recently());
  progress_soon();
}

std::size_t connected_link::bytes_held() const noexcept {
  std::size_t total = receives_.bytes_held() + spare_.size() + open_.size() + atomic_words_.size();
  for (const frame_pool::frame& next : sending_) total += next.size();
  return total;
}

}  // namespace cofab::detail
