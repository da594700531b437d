#include "paths/resumable_link.hpp"

#include <cofab/error.hpp>

#include "support/marks.hpp"

namespace cofab::detail {

resumable_link::resumable_link(loop& owner, link_ptr<frame_link> first, frame_writer& writer) noexcept
    : frame_link(owner, first->traits()),
      current_(std::move(first)),
      writer_(writer),
      nic_(current_->nic()),
      peer_(current_->peer()) {
  assert(current_->flow() && writer.all_sent());
  current_->flow()->keep_frames();
}

void resumable_link::report_to(link_events& events, session_stats& counts) noexcept {
  link::report_to(events, counts);
  current_->report_to(*this, counts);
}

void resumable_link::close() noexcept {
  current_.reset();
  candidate_.accepted.reset();
}

// Changing links

void resumable_link::leave_current() {
  if (!current_) return;
  writer_.end_frame();  // An open frame lies in that link's memory.
  unconfirmed_ = current_->flow()->take_unconfirmed();
  current_.reset();
}

void resumable_link::resume(link_ptr<frame_link> next) {
  if (current_) mark<"a session leaves a link that has not broken">();
  leave_current();
  assert(unconfirmed_.size() <= sent_);
  std::array<std::byte, sizeof sent_> opening{};
  protocol::writer(opening.data()).put(std::uint64_t{sent_ - unconfirmed_.size()});
  current_ = std::move(next);
  current_->report_to(*this, *counts_);
  current_->flow()->resume(opening, std::exchange(unconfirmed_, {}));
  next_on_link_.reset();
  traffic_ = true;
  ++counts_->failovers;
  events_->on_writable();
}

// A request can be overtaken by a later one, for which the dialler has given it up.
void resumable_link::await(link_ptr<frame_link> next, std::uint64_t epoch, std::span<const std::byte> reply) {
  if (epoch < candidate_.epoch) return mark<"a stale request for a frame link is dropped">();
  candidate_.epoch = epoch;
  candidate_.accepted = std::move(next);
  candidate_.accepted->report_to(candidate_, *counts_);
  candidate_.accepted->start(reply);
}

void resumable_link::candidate::on_frame(std::span<const std::byte> records) {
  if (records.empty()) return;
  try {
    home.resume(std::move(accepted));
  } catch (const std::bad_alloc&) {
    return home.events_->on_broken(errc::out_of_resources, "out of memory");
  }
  home.on_frame(records);
}

void resumable_link::on_broken(std::error_code code, std::string_view reason) {
  try {
    leave_current();
  } catch (const std::bad_alloc&) {
    code = errc::out_of_resources;
  }
  events_->on_broken(code, reason);
}

// Frames

std::span<std::byte> resumable_link::begin_frame(std::size_t wanted) {
  return current_ ? current_->begin_frame(wanted) : std::span<std::byte>();
}

void resumable_link::send_frame(std::size_t size) {
  assert(size != 0);  // The peer would not count it.
  current_->send_frame(size);
  ++sent_;
  traffic_ = true;
}

void resumable_link::tick() {
  if (current_) current_->tick();
}

void resumable_link::on_frame(std::span<const std::byte> records) {
  heard_ = true;
  try {
    if (!records.empty() && !is_new(records)) records = {};
  } catch (const protocol::violation& cause) {
    return events_->on_broken(errc::protocol_violation, cause.reason());
  }
  traffic_ = traffic_ || !records.empty();
  events_->on_frame(records);
}

bool resumable_link::is_new(std::span<const std::byte> records) {
  if (!next_on_link_) {
    protocol::reader(records).get(next_on_link_.emplace());
    if (*next_on_link_ > received_) protocol::refuse("it left a frame out");
    return false;
  }
  if ((*next_on_link_)++ != received_) {
    mark<"a frame that came before is skipped">();
    return false;
  }
  ++received_;
  return true;
}

}  // namespace cofab::detail
