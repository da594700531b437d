#pragma once

#include "link/address.hpp"
#include "loop/loop.hpp"
#include "protocol/side_channel.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {

/// The TCP connection beside a connectionless link. It carries a few small records, so nothing is ever queued for it.
class side_socket final : public poller {
 public:
  /// Only from the loop's turn. A report may close the socket, and must not destroy it.
  class events {
   public:
    /// One or more whole records. May throw a violation, which ends the socket with EPROTO.
    virtual void on_records(protocol::reader records) = 0;
    /// `code` is an errno, or zero at the end of the stream.
    virtual void on_ended(int code) = 0;

   protected:
    ~events() = default;
  };

  /// Bound to `source`, if that is valid. Throws cofab::error.
  static unique_fd open(int family, const socket_address& source = {});

  side_socket(loop& owner, events& target, unique_fd socket) noexcept;
  ~side_socket() override { close(); }

  /// Connects, and then sends `opening`.
  void dial(const socket_address& peer, std::vector<std::byte> opening);
  /// For a socket that is connected already.
  void begin_reading() { watch(socket_.get()); }

  /// A failure shows as `on_ended`.
  void send(const auto& record) noexcept { send_to(socket_, record); }
  void send_records(std::span<const std::byte> bytes) noexcept { send_bytes(socket_, bytes); }
  static void send_to(const unique_fd& socket, const auto& record) noexcept {
    std::array<std::byte, protocol::largest_side_record> bytes;  // NOLINT(*-member-init): filled next
    protocol::encode(record, 0, bytes.data());
    send_bytes(socket, std::span(bytes).first(protocol::encoded_size(record)));
  }

  /// Both stop the reports.
  unique_fd release() noexcept;
  void close() noexcept;

 private:
  static void send_bytes(const unique_fd& socket, std::span<const std::byte> bytes) noexcept;

  bool poll() override;
  bool may_sleep() override { return true; }
  void on_readable() noexcept override;
  void finish_dialling();
  void read();
  void end(int code);

  events& target_;
  unique_fd socket_;
  std::vector<std::byte> opening_;  // Until connected.
  int failure_ = 0;
  bool ready_ = false;
  std::array<std::byte, protocol::largest_side_record> received_{};
  std::size_t size_ = 0;
};

}  // namespace cofab::detail
