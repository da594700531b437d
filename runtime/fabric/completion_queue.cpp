#include "fabric/completion_queue.hpp"

#include <array>
#include <cstdlib>

#include "fabric/epoll_members.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr std::size_t batch_size = 64;

// A post that asked for no completion can still fail, with no context or with one of all ones.
context* context_from(void* given) noexcept {
  return reinterpret_cast<std::uintptr_t>(given) == UINTPTR_MAX ? nullptr : static_cast<context*>(given);
}

}  // namespace

completion_queue::completion_queue(loop& owner, duration spin, std::shared_ptr<nic> on, bool first,
                                   std::shared_ptr<event_queue> events)
    : poller(owner, spin), nic_(std::move(on)), events_(std::move(events)) {
  fi_cq_attr attributes{};
  const quirks& row = nic_->row();
  // A device's queue must hold every post of every link, or it overruns. A software queue grows.
  attributes.size = row.domain_per_device ? row.links_per_queue * (transmit_depth + receive_depth) : 1024;
  attributes.format = FI_CQ_FORMAT_MSG;
  if (first && row.links_without_epoll != 0) list_.emplace();
  attributes.wait_obj = list_ ? FI_WAIT_POLLFD : FI_WAIT_FD;
  queue_ = open<fid_cq>("fi_cq_open", [&](auto out) {
    const queue_signal::opening watched(row.signals_each_completion ? &signal_ : nullptr);
    return fi_cq_open(nic_->handle(), &attributes, out, nullptr);
  });
  taken_.reserve(batch_size);
  watch(list_ ? list_->fd() : wait_fd_of(queue_->fid));
}

void completion_queue::give_up(const char* call, long status) {
  failed_ = true;
  unwatch();
  const std::string reason = fmt::format("{} keeps failing with {}", call, describe_failure(status));
  while (!sinks_.empty()) sinks_.pop_front().fail(classify_refusal(status), reason);
}

bool completion_queue::take_batch() {
  if (failed_) return false;
  std::array<fi_cq_msg_entry, batch_size> entries;  // NOLINT(*-member-init): filled by the read
  const queue_signal::reading quietly(signal_);
  const ssize_t count = fi_cq_read(handle(), entries.data(), entries.size());
  for (ssize_t index = 0; index < count; ++index) {
    const fi_cq_msg_entry& entry = entries[static_cast<std::size_t>(index)];
    taken_.push_back({context_from(entry.op_context), entry.len, 0, 0});
  }
  if (reads_.lasts(count)) give_up("fi_cq_read", count);
  if (count != -FI_EAVAIL) return count > 0;
  for (fi_cq_err_entry failed{}; fi_cq_readerr(handle(), &failed, 0) > 0; failed = {}) {
    reads_ = {};
    taken_.push_back(
        {context_from(failed.op_context), 0, failed.err != 0 ? std::abs(failed.err) : FI_EOTHER, failed.prov_errno});
  }
  return true;
}

void completion_queue::drain() {
  const access_gate::pass touching(owner().gate);
  while (take_batch()) {
  }
  wake();
}

void completion_queue::append(const completion& last) {
  drain();
  taken_.push_back(last);
}

void completion_queue::close(owned<fid_ep> endpoint, const completion_sink& sink) {
  if (list_) list_->clear();
  endpoint.reset();
  retired_ = nic_->row().links_per_queue == 1;
  if (!retired_) drain();
  for (std::size_t index = next_; index < taken_.size(); ++index) {
    if (taken_[index].of && taken_[index].of->sink == &sink) taken_[index].of = nullptr;
  }
}

std::vector<int> completion_queue::fds() {
  std::vector<int> found;
  if (list_) {
    for (const pollfd& next : list_->fetch(queue_->fid)) found.push_back(next.fd);
  } else {
    for (const epoll_member& next : members_of(open_listing(wait_fd_of(queue_->fid)))) found.push_back(next.fd);
  }
  return found;
}

void completion_queue::on_readable() noexcept {
  woken_ = true;
  wake();
}

bool completion_queue::poll() {
  if (retired_) return false;
  take_batch();
  const bool found = next_ < taken_.size();
  // Bytes or a wake-up with no completion mean that a peer's RMA is moving through us, and more of it is likely.
  const bool received = a_copy_has_received();
  if ((std::exchange(woken_, false) || received) && !found && nic_->row().target_moves_data) stay_awake();
  // By index, since a completion may close a link. That adds entries to `taken_`, and clears that link's own.
  while (next_ < taken_.size()) {
    const completion done = taken_[next_++];
    if (done.of) done.of->sink->on_completion(done);
  }
  taken_.clear();
  next_ = 0;
  return (events_ && events_->service()) || found || received;
}

bool completion_queue::may_sleep() {
  fid* queue = &queue_->fid;
  if (retired_) return true;
  if (failed_ || !taken_.empty()) return taken_.empty();
  if (!signal_.settle()) return false;
  const int status = fi_trywait(nic_->fabric(), &queue, 1);
  if (waits_.lasts(status)) give_up("fi_trywait", status);
  return taken_.empty() && status != -FI_EAGAIN && (!list_ || list_->follow(*queue));
}

}  // namespace cofab::detail::fabric
