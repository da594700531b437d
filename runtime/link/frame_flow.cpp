#include "link/frame_flow.hpp"

#include <cassert>

#include "support/marks.hpp"

namespace cofab::detail {

using protocol::frame_header;

void frame_flow::learn_peer(std::uint32_t receives, std::size_t frame_size) noexcept {
  credits.learn_peer_receives(receives);
  peer_frame_size_ = std::min(frame_size, protocol::medium_frame_size);
}

void frame_flow::tick() noexcept {
  heartbeat_due_ = !std::exchange(sent_since_tick_, false);
  if (!joining_) parts_ = decltype(parts_)();
  owner_.defer(progress_);
}

void frame_flow::seal(std::byte* buffer, std::size_t size, bool continues) noexcept {
  // On a slow path, the bytes that earn an unprompted answer can take so long that the path would seem dead.
  constexpr std::size_t most_without_probe = std::size_t{32} << 10U;
  if (keeping_) kept_since_probe_ += size;
  const bool probes = probe_due_ || kept_since_probe_ >= most_without_probe;
  if (probes) kept_since_probe_ = 0;
  frame_header{credits.spend(), continues, probes}.encode(buffer);
  if (std::exchange(probe_due_, false)) probe_credit_ = credits.spent();
  sent_since_tick_ = true;
  heartbeat_due_ = false;
}

std::span<std::byte> frame_flow::begin_in_backlog() {
  assert(!open_);
  open_ = allocate(protocol::medium_frame_size);
  return {open_.get(), peer_frame_size_ - frame_header::size};
}

void frame_flow::end_in_backlog(std::size_t size) {
  assert(open_ && size != 0 && size <= peer_frame_size_ - frame_header::size);
  const std::span<const std::byte> records(open_.get(), size);
  backlog_.push_back({.records = records, .own = std::move(open_), .kept = keeping_});
}

std::size_t frame_flow::cut_part(std::span<std::byte> buffer) noexcept {
  assert(has_part() && buffer.size() > frame_header::size);
  stored_frame& oldest = backlog_.front();
  const std::size_t size = std::min(buffer.size() - frame_header::size, oldest.records.size() - oldest.cut);
  protocol::writer(&buffer[frame_header::size]).put_bytes(oldest.records.subspan(oldest.cut, size));
  oldest.cut += size;
  const bool continues = oldest.cut != oldest.records.size();
  seal(buffer.data(), size, continues);
  oldest.last_credit = credits.spent();
  if (!continues)
    oldest.kept ? unconfirmed_.splice(unconfirmed_.end(), backlog_, backlog_.begin()) : backlog_.pop_front();
  return frame_header::size + size;
}

std::span<const std::byte> frame_flow::receive(const frame_header& header, std::span<const std::byte> part) {
  credits.frame_arrived(header.returned, header.probes);
  while (!unconfirmed_.empty() && unconfirmed_.front().last_credit <= credits.confirmed()) unconfirmed_.pop_front();
  if (part.empty() || !(joining_ || header.continues)) return part;
  if (!std::exchange(joining_, header.continues)) parts_.clear();
  if (parts_.size() + part.size() > protocol::wide_frame_size) protocol::refuse("it sent a frame larger than agreed");
  parts_.insert(parts_.end(), part.begin(), part.end());
  return joining_ ? std::span<const std::byte>() : parts_;
}

frame_flow::stored_frame frame_flow::copy_of(std::span<const std::byte> records) {
  block own = allocate(records.size());
  protocol::writer(own.get()).put_bytes(records);
  const std::span<const std::byte> copy(own.get(), records.size());
  return {copy, std::move(own)};
}

frame_flow::stored_frame frame_flow::copy_of_kept(std::span<const std::byte> records) {
  mark<"a kept frame is copied">();
  return copy_of(records);
}

void frame_flow::keep(std::span<const std::byte> records, frame_pool::frame buffer) {
  assert(keeping_ && !records.empty());
  unconfirmed_.push_back(buffer ? stored_frame{records, {nullptr, {}}, std::move(buffer)} : copy_of_kept(records));
  unconfirmed_.back().last_credit = credits.spent();
}

frame_flow::frame_list frame_flow::take_unconfirmed() {
  assert(!open_);
  if (!backlog_.empty() && backlog_.front().kept && backlog_.front().cut != 0) mark<"a link is left in mid-frame">();
  frame_list all = std::exchange(unconfirmed_, {});
  all.splice(all.end(), backlog_);
  all.remove_if([](const stored_frame& next) { return !next.kept; });
  for (stored_frame& next : all) {
    if (next.sent) next = copy_of_kept(next.records);
    next.cut = 0;
  }
  return all;
}

void frame_flow::resume(std::span<const std::byte> opening, frame_list frames) {
  assert(!keeping_ && backlog_.empty());
  keeping_ = true;
  backlog_ = std::move(frames);
  backlog_.emplace_front(copy_of(opening)).kept = false;
  owner_.defer(progress_);
}

void frame_flow::probe() noexcept {
  if (is_probing()) return;
  probe_due_ = true;
  owner_.defer(progress_);
}

std::size_t frame_flow::bytes_held() const noexcept {
  std::size_t total = 0;
  for (const stored_frame& next : unconfirmed_) total += next.sent && !next.sent.is_shared() ? next.sent.size() : 0;
  return total;
}

}  // namespace cofab::detail
