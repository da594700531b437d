#pragma once

#include <deque>
#include <unordered_map>

#include "fabric/shared_endpoint.hpp"
#include "link/packet/socket_path.hpp"
#include "loop/backstop.hpp"

namespace cofab::detail::fabric {

/// What a runtime's sessions with one peer have in flight, which is all that the peer can hold of the provider's queue
/// by freezing. Sessions that find it full take turns.
struct peer_line {
  std::size_t in_flight = 0;  // With the places that have been promised.
  std::deque<shared_path*> waiting;
};

/// One session's packets on an endpoint that it shares. Each starts with the token of the end that it is for, so one
/// for a session that has ended finds nobody.
class shared_path final : public socket_path, public list_node {
 public:
  /// Throws cofab::error.
  shared_path(std::shared_ptr<packet_port> port, const side_route& route);
  ~shared_path() override { close(); }

  [[nodiscard]] std::size_t packet_size() const noexcept override { return packet_size_; }
  std::span<std::byte> begin_packet() override;
  void send_packet(std::size_t size) override;
  void stay_awake() noexcept override;

 private:
  friend class packet_port;

  [[nodiscard]] protocol::introduction introduce() const override { return ours_; }
  void meet(const protocol::introduction& other) override;
  void wake_fabric() noexcept override;
  void poll_fabric() override;
  void leave_fabric() noexcept override;

  bool take_place();
  void post();
  void retry();

  std::shared_ptr<packet_port> port_;
  protocol::introduction ours_;
  std::uint64_t peer_token_ = 0;
  std::size_t packet_size_ = 0;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  fi_addr_t destination_ = FI_ADDR_NOTAVAIL;
  packet_buffer* next_ = nullptr;     // Being filled or, with a size, refused by the provider.
  packet_buffer* granted_ = nullptr;  // What it was waiting for.
  list<packet_buffer> in_flight_;
  peer_line* line_ = nullptr;
  bool in_line_ = false;
  bool has_place_ = false;
  bool wants_room_ = false;
  bool awaits_buffer_ = false;
};

/// One runtime's side of a shared endpoint.
class packet_port final : public poller {
 public:
  packet_port(loop& owner, duration spin, std::shared_ptr<shared_endpoint> endpoint, std::size_t member);
  ~packet_port() override;

  /// Sends to a dead peer may never complete. Once they hold a quarter of the provider's queue, new sessions go
  /// elsewhere, as they do when some peer might be out of this endpoint's reach for good.
  [[nodiscard]] bool clogged() const noexcept {
    return failed_ || lost_a_message_ || endpoint_->crowded() || abandoned_ > endpoint_->transmit_size() / 4;
  }
  void take_forwarded(std::vector<std::byte> packet);

 private:
  friend class shared_path;

  bool poll() override;
  bool may_sleep() override;
  bool read(fid_cq* queue);
  void give_up(const char* call, long status);
  void on_completion(void* context, std::size_t size, const fi_cq_err_entry* failed);
  void on_sent(packet_buffer& buffer, const fi_cq_err_entry* failed);
  void dispatch(std::span<const std::byte> packet);
  void look_again() { wake(); }

  std::uint64_t join(shared_path& path);
  void leave(shared_path& path) noexcept;
  /// Null if no more can be pinned. Throws cofab::error if there is none to wait for either.
  packet_buffer* take_buffer();
  void give_back(packet_buffer& buffer) noexcept;
  void give_up_place(peer_line& line) noexcept;

  std::shared_ptr<shared_endpoint> endpoint_;
  std::size_t member_;
  shared_endpoint::contexts contexts_;
  std::unordered_map<std::uint64_t, shared_path*> paths_;
  std::unordered_map<fi_addr_t, peer_line> lines_;
  list<shared_path> stirring_;  // Those that have a post to retry, or may have to ask to be woken.
  std::vector<packet_buffer*> free_;
  std::size_t send_buffers_ = 0;
  std::deque<shared_path*> awaiting_buffers_;
  std::vector<packet_buffer*> unposted_;
  std::vector<std::vector<std::byte>> forwarded_;
  std::size_t in_flight_ = 0;
  std::size_t abandoned_ = 0;
  std::size_t in_lines_ = 0;
  failure_streak reads_;
  failure_streak waits_;
  bool failed_ = false;
  bool lost_a_message_ = false;
  backstop<packet_port, &packet_port::look_again> backstop_;
};

}  // namespace cofab::detail::fabric
