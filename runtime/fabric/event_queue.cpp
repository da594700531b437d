#include "fabric/event_queue.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr int events_per_poll = 8;

// The provider's sizes are not always true, so data is copied into a buffer that is large enough for any.
constexpr std::size_t most_data = 256;

}  // namespace

event_queue::event_queue(loop& owner, std::shared_ptr<nic> on) : poller(owner, {}), nic_(std::move(on)) {
  fi_eq_attr attributes{};
  attributes.wait_obj = FI_WAIT_FD;
  queue_ = open<fid_eq>("fi_eq_open", [&](auto out) { return fi_eq_open(nic_->fabric(), &attributes, out, nullptr); });
}

void event_queue::forget(const fid* endpoint) {
  if (!nic_->row().shutdown_outlives_endpoint) return;
  closed_.push_back(endpoint);
  wake();
}

void event_queue::give_up(const char* call, long status) {
  failed_ = true;
  unwatch();
  const std::string reason = fmt::format("{} keeps failing with {}", call, describe_failure(status));
  while (!sinks_.empty()) sinks_.pop_front().on_queue_failed(classify_refusal(status), reason);
}

bool event_queue::read_one() {
  if (failed_) return false;
  alignas(fi_eq_cm_entry) std::array<std::byte, sizeof(fi_eq_cm_entry) + most_data> buffer{};
  std::uint32_t event = 0;
  before_read();
  errno = 0;  // tcp 1.17 takes a stale EAGAIN for the reason that a peer's close gave it no bytes.
  const ssize_t size = fi_eq_read(queue_.get(), &event, buffer.data(), buffer.size(), 0);
  after_progress();
  const ssize_t status = size == -FI_EAVAIL ? read_error() : size;
  if (reads_.lasts(status)) {
    give_up("fi_eq_read", status);
    return false;
  }
  if (size == -FI_EAGAIN) {
    closed_.clear();
    return false;
  }
  if (size == -FI_EAVAIL) return true;
  if (size < 0) {
    log(log_level::debug, "fi_eq_read failed with {}", describe_failure(size));
    if (sole_sink_) sole_sink_->on_error(static_cast<int>(-size), {});
  } else if (event == FI_CONNREQ || event == FI_CONNECTED || event == FI_SHUTDOWN) {
    const auto& entry = *reinterpret_cast<const fi_eq_cm_entry*>(buffer.data());
    // A new endpoint may have a closed one's address, but connects only after that one's events have been read.
    if (event == FI_CONNECTED) std::erase(closed_, entry.fid);
    if (event == FI_SHUTDOWN && std::ranges::count(closed_, entry.fid) != 0) return true;
    const std::size_t length = std::clamp(static_cast<std::size_t>(size), sizeof entry, buffer.size());
    static_cast<event_sink*>(entry.fid->context)
        ->on_event(event, info_ptr(event == FI_CONNREQ ? entry.info : nullptr),
                   std::span(buffer).first(length).subspan(sizeof entry));
  }
  return true;
}

ssize_t event_queue::read_error() {
  std::array<std::byte, most_data> data{};
  fi_eq_err_entry entry{};
  entry.err_data = data.data();
  entry.err_data_size = data.size();
  if (fi_eq_readerr(queue_.get(), &entry, 0) < 0) return -FI_EAVAIL;
  event_sink* const sink = entry.fid ? static_cast<event_sink*>(entry.fid->context) : sole_sink_;
  if (sink) sink->on_error(std::abs(entry.err), std::span(data).first(std::min(entry.err_data_size, data.size())));
  return 0;
}

bool event_queue::poll() {
  int count = 0;
  while (count < events_per_poll && read_one()) ++count;
  return count > 0;
}

bool event_queue::may_sleep() {
  if (failed_) return true;
  fid* queue = &queue_->fid;
  errno = 0;
  const int status = fi_trywait(nic_->fabric(), &queue, 1);
  after_progress();
  if (waits_.lasts(status)) give_up("fi_trywait", status);
  return status != -FI_EAGAIN;
}

}  // namespace cofab::detail::fabric
