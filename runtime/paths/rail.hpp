#pragma once

#include "paths/pairing.hpp"
#include "paths/path_host.hpp"
#include "protocol/rail_life.hpp"

namespace cofab::detail {

/// The domains at the two ends of a rail.
struct nic_pair {
  std::uint32_t ours = 0;
  std::uint32_t theirs = 0;
};

/// A rail link on its path, from its handshake until it closes or falls silent. A derived class decides what it
/// carries.
class rail : protected link_events {
 public:
  struct origin {
    link_ptr<rail_link> over;
    path& route;
    protocol::role side;
    protocol::attachment which;
  };

  rail(const rail&) = delete;
  rail& operator=(const rail&) = delete;
  virtual ~rail() { --route.rails; }

  void accept(std::span<const std::byte> reply) { link_->start(reply); }
  /// As if the provider had reported its failure.
  void lose(std::string_view reason) { on_broken(errc::peer_lost, reason); }
  void close_link() noexcept { link_.reset(); }
  [[nodiscard]] bool is_open() const noexcept { return !severed_ && life.now() == protocol::rail_life::state::open; }

  /// As the link's. The rail is then closed in the next pump, which does not count as a failure.
  void sever() noexcept;
  [[nodiscard]] bool severed() const noexcept { return severed_; }

  /// Counts the calls since it last got anywhere, while it has something to wait for.
  unsigned count_quiet_check() noexcept;
  [[nodiscard]] std::size_t bytes_held() const noexcept { return link_ ? link_->bytes_held() : 0; }

  /// The record by which this end is announced, and the peer's. The first throws cofab::error, and the second a
  /// violation.
  [[nodiscard]] virtual protocol::rail_open announcement() = 0;
  virtual void on_announced(const protocol::rail_open& theirs) = 0;
  /// Sends what is due. Returns false if the rail must close, because something has waited too long for its peer.
  virtual bool pump() = 0;
  /// Call once a heartbeat.
  virtual void tick();
  [[nodiscard]] virtual std::uint64_t bytes_moved() const noexcept = 0;
  /// Of any kind, with or without bytes of a transfer.
  [[nodiscard]] virtual std::uint64_t chunks_completed() const noexcept = 0;
  /// Whether it has posts in flight, and whether any of those is for a transfer.
  [[nodiscard]] virtual bool busy() const noexcept = 0;
  [[nodiscard]] virtual bool holds_transfers() const noexcept = 0;

  const std::uint64_t epoch;
  const bool proves_path;
  path& route;
  nic_pair nics;
  protocol::rail_life life;
  std::string why_broken;
  bool refusing = false;  // The link refused its last post.

 protected:
  rail(path_host& host, origin from);

  /// Returns false if the link refused it, and then `on_writable` follows.
  template <class Record>
  bool send(const Record& record) {
    std::array<std::byte, protocol::record_header_size + sizeof record> bytes{};
    protocol::encode(record, 0, bytes.data());
    return send_proof() && link_->send_records(std::span(bytes).first(protocol::encoded_size(record)));
  }

  link_ptr<rail_link> link_;

 private:
  void on_connected(std::span<const std::byte> /*data*/) override { session_.wake(); }
  void on_rejected(std::span<const std::byte> /*data*/) override {}
  void on_broken(std::error_code code, std::string_view reason) override;
  bool send_proof();

  path_host& session_;
  std::uint64_t progress_at_check_ = 0;
  unsigned quiet_checks_ = 0;
  bool owes_proof_ = proves_path;
  bool severed_ = false;
};

}  // namespace cofab::detail
