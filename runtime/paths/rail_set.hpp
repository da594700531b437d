#pragma once

#include "paths/path_table.hpp"
#include "paths/rail.hpp"

namespace cofab::detail {

/// Makes the rails that a `rail_set` looks after.
class rail_maker {
 public:
  virtual std::unique_ptr<rail> make_rail(rail::origin from) = 0;

 protected:
  ~rail_maker() = default;
};

/// A session's rails: it opens them when they are wanted, and closes those that fail.
///
/// Whoever closes a rail says so on the frame link, and the peer closes its end and confirms. Until then bytes may
/// still be landing from it, so nothing is posted on any other. Records need not wait, since they follow the notice.
class rail_set {
 public:
  using rail_list = std::vector<std::unique_ptr<rail>>;

  rail_set(path_host& host, rail_maker& maker, protocol::role side) noexcept
      : paths(host),
        host_(host),
        maker_(maker),
        side_(side),
        check_(host.owner, *this),
        patience_(host.owner, *this),
        redial_(host.owner, *this) {}

  /// When the hellos have been exchanged.
  void allow(std::size_t most) noexcept { limit_ = most; }
  [[nodiscard]] bool allowed() const noexcept { return limit_ != 0; }
  [[nodiscard]] bool retired() const noexcept { return retired_; }

  /// For the acceptor. A closed rail's successor may come before the notice does.
  [[nodiscard]] bool has_room() const noexcept { return !retired_ && rails_.size() < 2 * limit_; }
  void adopt(link_ptr<rail_link> accepted, protocol::attachment which, std::span<const std::byte> reply);

  void on_record(const protocol::rail_open& record);
  void on_record(const protocol::rail_closed& record);
  void on_record(const protocol::rail_fenced& record);
  void on_record(const protocol::rails_wanted& record);
  void on_record(const protocol::rail_port& record);

  /// `waiting` says that something waits for a rail, or is on one.
  void pump(bool waiting);
  /// Call once a heartbeat.
  void tick();

  /// Severs those on which the peer may be posting. It is safe wherever a pass of the loop's gate is taken.
  void sever() noexcept;
  /// Closes them all, and has no more.
  void retire();

  void close_all();
  void close_where(const std::function<bool(rail&)>& doomed);
  /// For the session's end. Nothing is said to the peer.
  void end() noexcept;

  [[nodiscard]] const rail_list& all() const noexcept { return rails_; }
  [[nodiscard]] bool may_post() const noexcept { return unconfirmed_.empty(); }
  [[nodiscard]] bool any_open() const noexcept;
  /// Whether either side has had work for rails since the last heartbeat.
  [[nodiscard]] bool in_use() const noexcept { return ours_wanted_ || theirs_wanted_; }
  /// How long it has been without an open rail, since something began to wait for one.
  enum class wait : std::uint8_t { brief, too_long, hopeless };
  [[nodiscard]] wait waited() const noexcept { return waited_; }

  [[nodiscard]] std::vector<rail_status> status() const;

  path_table paths;

 private:
  struct closed_rail {
    std::uint64_t epoch;
    path* route;
    std::string why_broken;  // It counts once it is confirmed, since the peer may have closed it on purpose.
  };

  rail* find(std::uint64_t epoch) const noexcept;
  std::unique_ptr<rail> remove(rail& which) noexcept;
  void note_loss(path& route, std::string_view reason, duration most_pause);
  void want(bool wanted);
  void finish_attempts();
  void dial();
  void close_stalled(unsigned most_quiet_checks);
  void on_check();
  void on_patience_over();
  void on_redial_due() { host_.wake(); }

  path_host& host_;
  rail_maker& maker_;
  protocol::role side_;
  std::size_t limit_ = 0;
  rail_list rails_;
  std::vector<std::unique_ptr<dial_attempt>> attempts_;
  std::vector<closed_rail> unconfirmed_;
  bool ours_wanted_ = false;
  bool theirs_wanted_ = false;
  bool waiting_ = false;
  bool retired_ = false;
  bool used_since_tick_ = false;
  wait waited_ = wait::brief;
  unsigned recent_stalls_ = 0;
  member_timer<rail_set, &rail_set::on_check> check_;
  member_timer<rail_set, &rail_set::on_patience_over> patience_;
  member_timer<rail_set, &rail_set::on_redial_due> redial_;
};

}  // namespace cofab::detail
