#pragma once

#include "fabric/passive_endpoint.hpp"
#include "fabric/posting.hpp"

namespace cofab::detail::fabric {

/// What an endpoint is opened on.
struct endpoint_place {
  std::shared_ptr<nic> on;
  std::uint32_t index;
  std::shared_ptr<completion_queue> completions;
  std::shared_ptr<event_queue> events;
  bool events_are_private;
};

/// A queue pair over FI_EP_MSG.
class connected_endpoint final : public posting_endpoint, event_sink {
 public:
  /// `info` names the peer to dial, or the request to accept. Throws cofab::error.
  connected_endpoint(endpoint_place place, fi_info& info);
  ~connected_endpoint() override { connected_endpoint::close(); }

  /// Makes this the accepting side.
  void answer(std::unique_ptr<connection_request> request) noexcept { request_ = std::move(request); }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return index_; }
  [[nodiscard]] socket_address peer() const noexcept override { return peer_; }
  [[nodiscard]] socket_address local() const noexcept override { return name_of(endpoint_->fid); }
  void start(queue_pair_events& events, std::span<const std::byte> data) override;
  void close() noexcept override;
  void sever() noexcept override;

 private:
  void on_event(std::uint32_t event, info_ptr info, std::span<const std::byte> data) override;
  void on_error(int code, std::span<const std::byte> data) override;
  void on_queue_failed(std::error_code code, const std::string& reason) override;
  void disconnect_socket();
  void await_flush();

  std::shared_ptr<fabric::nic> nic_;
  std::uint32_t index_;
  std::shared_ptr<event_queue> event_queue_;
  std::unique_ptr<connection_request> request_;
  socket_address peer_;
  enum class ending : std::uint8_t { none, disconnected, shut_down } ending_ = ending::none;
};

}  // namespace cofab::detail::fabric
