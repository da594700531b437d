#include "fabric/passive_endpoint.hpp"

#include <rdma/rdma_cma.h>

#include <algorithm>
#include <array>

#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

/// How verbs' handle of a request begins, in every release that leaks. An endpoint that is opened for the request takes
/// the identifier and leaves null.
struct verbs_request {
  fid handle;
  rdma_cm_id* identifier;
};

// The identifier is taken away first, so that a libfabric with the fix ported back cannot destroy it a second time.
void reject_by_hand(fid& handle, std::span<const std::byte> data) noexcept {
  rdma_cm_id* const identifier = std::exchange(reinterpret_cast<verbs_request&>(handle).identifier, nullptr);
  if (!identifier) return;
  std::array<std::byte, UINT8_MAX> sized{static_cast<std::byte>(data.size())};  // As the provider frames it.
  std::ranges::copy(data, sized.begin() + 1);
  ::rdma_reject(identifier, sized.data(), static_cast<std::uint8_t>(data.size() + 1));
  ::rdma_destroy_id(identifier);
}

}  // namespace

void fabric_request::reject(std::span<const std::byte> data) noexcept {
  if (std::exchange(answered_, true)) return;
  if (from_->on->row().rejection_leaks) reject_by_hand(*info_->handle, data);
  fi_reject(from_->endpoint.get(), info_->handle, data.data(), data.size());  // It also frees the handle.
}

passive_endpoint::passive_endpoint(loop& owner, const std::shared_ptr<nic>& on, fi_info& info, const settings& config,
                                   request_handler on_request, const listening_point& whole)
    : event_queue(owner, on),
      handles_(std::make_shared<passive_handles>(passive_handles{on, handle(), nullptr})),
      on_request_(std::move(on_request)),
      whole_(whole),
      patience_(config.connect_timeout),
      reaper_(owner, *this),
      pause_(owner, *this) {
  event_sink* const sink = this;
  handles_->endpoint =
      open<fid_pep>("fi_passive_ep", [&](auto out) { return fi_passive_ep(on->fabric(), &info, out, sink); });
  check(fi_pep_bind(handles_->endpoint.get(), &handle()->fid, 0), "fi_pep_bind");
  check(fi_listen(handles_->endpoint.get()), "fi_listen");
  if (on->row().guard_accepts) guard_.emplace(wait_fd_of(handle()->fid), config.max_handshakes);
  attach(*sink);
  wait_by_itself();
}

passive_endpoint::~passive_endpoint() {
  unwatch();
  event_sink::unlink();
  on_request_ = nullptr;
  if (!guard_) return;
  if (owner().runner()->on_offer()) {
    guard_->leave_to_child();
    return;
  }
  guard_->stop_listening();
  guard_->drop_accepted_before(time_point::max());
  // Let the provider free those sockets, and reject the requests that it has already read.
  for (int reads = 0; reads < 64 && !guard_->empty(); ++reads) read_one();
  while (read_one()) {
  }
}

void passive_endpoint::on_event(std::uint32_t event, info_ptr info, std::span<const std::byte> data) {
  if (event != FI_CONNREQ) return;
  auto request = std::make_unique<fabric_request>(handles_, std::move(info), data);
  request->on_device = handles_->on->row().domain_per_device;
  request->took_last_fd = !spare_.take_back();
  if (on_request_) on_request_(std::move(request));
  spare_.take_back();
}

void passive_endpoint::on_error(int code, std::span<const std::byte> /*data*/) {
  log(log_level::debug, "the listener on {} reported {}", address().text(), describe_failure(code));
}

void passive_endpoint::on_queue_failed(std::error_code code, const std::string& reason) {
  if (whole_.on_failure) whole_.on_failure(code, reason);
}

void passive_endpoint::before_read() { client_was_queued_ = guard_ && on_request_ && guard_->client_is_queued(); }

void passive_endpoint::after_progress() {
  if (!guard_) return;
  const bool accepted = guard_->survey(owner().now());
  if (guard_->empty()) {
    reaper_.stop();
  } else if (!reaper_.pending()) {
    reaper_.expire_after(patience_ / 4);
  }
  if (std::exchange(client_was_queued_, false) && !accepted && watching() && !spare_.give_up()) {
    // accept() is failing and the fd stays readable, so waiting on it would spin.
    log(log_level::debug, "the listener on {} cannot accept: out of file descriptors?", address().text());
    unwatch();
    pause_.expire_after(pause_without_fds);
  }
}

void passive_endpoint::drop_silent_clients() {
  guard_->drop_accepted_before(owner().now() - patience_);
  wake();
}

void passive_endpoint::resume() {
  spare_.take_back();
  wait_by_itself();
}

}  // namespace cofab::detail::fabric
