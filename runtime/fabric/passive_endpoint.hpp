#pragma once

#include "fabric/accept_guard.hpp"
#include "fabric/event_queue.hpp"
#include "link/spare_fd.hpp"
#include "link/transport.hpp"

namespace cofab::detail::fabric {

/// A listening endpoint with what it depends on, kept alive by the requests that came from it.
struct passive_handles {
  std::shared_ptr<nic> on;
  std::shared_ptr<fid_eq> queue;
  owned<fid_pep> endpoint;
};

class fabric_request final : public connection_request {
 public:
  fabric_request(std::shared_ptr<passive_handles> from, info_ptr info, std::span<const std::byte> data)
      : from_(std::move(from)), info_(std::move(info)), data_(data.begin(), data.end()) {}
  ~fabric_request() override { fabric_request::reject({}); }

  [[nodiscard]] std::span<const std::byte> data() const noexcept override { return data_; }
  [[nodiscard]] socket_address peer() const noexcept override { return socket_address(info_->dest_addr); }
  void reject(std::span<const std::byte> data) noexcept override;

  [[nodiscard]] fi_info& info() const noexcept { return *info_; }
  [[nodiscard]] const nic& listened_on() const noexcept { return *from_->on; }
  /// fi_accept has freed the provider's handle.
  void set_answered() noexcept { answered_ = true; }

 private:
  std::shared_ptr<passive_handles> from_;
  info_ptr info_;
  std::vector<std::byte> data_;
  bool answered_ = false;
};

/// Listens on one address. It has an event queue to itself, because a queue must never be read again once a listener
/// on it has closed.
class passive_endpoint final : event_queue, event_sink {
 public:
  /// Throws cofab::error.
  passive_endpoint(loop& owner, const std::shared_ptr<nic>& on, fi_info& info, const settings& config,
                   request_handler on_request, const listening_point& whole);
  ~passive_endpoint() override;

  [[nodiscard]] socket_address address() const noexcept { return name_of(handles_->endpoint->fid); }

 private:
  void on_event(std::uint32_t event, info_ptr info, std::span<const std::byte> data) override;
  void on_error(int code, std::span<const std::byte> data) override;
  void on_queue_failed(std::error_code code, const std::string& reason) override;
  void before_read() override;
  void after_progress() override;
  void drop_silent_clients();
  void resume();

  std::shared_ptr<passive_handles> handles_;
  request_handler on_request_;
  const listening_point& whole_;
  duration patience_;
  spare_fd spare_;
  std::optional<accept_guard> guard_;
  bool client_was_queued_ = false;
  member_timer<passive_endpoint, &passive_endpoint::drop_silent_clients> reaper_;
  member_timer<passive_endpoint, &passive_endpoint::resume> pause_;
};

}  // namespace cofab::detail::fabric
