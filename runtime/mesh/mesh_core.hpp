// Keeps one session to each member. Both ends of a pair dial while they have none. The two greet each other on every
// session that results, the lower rank keeps the first and says so, and the rest are dropped.
#pragma once

#include <list>

#include <cofab/mesh.hpp>

#include "mesh/collectives.hpp"
#include "mesh/events.hpp"
#include "support/back_off.hpp"

namespace cofab::detail {

/// The addresses without blanks around them. Throws cofab::error unless they make a mesh that has this rank.
std::vector<std::string> checked_members(unsigned rank, const std::vector<std::string>& addresses);

/// Lives while it has handles or callbacks.
class mesh_core final : public counted, public std::enable_shared_from_this<mesh_core>, mesh_host {
 public:
  /// It dials with `secret`, which `own` has too, or else with the runtime's.
  static handle open(const runtime& on, unsigned rank, std::vector<std::string> addresses, listener own,
                     std::string secret = {});

  [[nodiscard]] unsigned rank() const noexcept { return hello_.from; }
  [[nodiscard]] const std::vector<std::string>& addresses() const noexcept { return addresses_; }
  [[nodiscard]] session peer(unsigned rank) const;
  [[nodiscard]] std::string missing() const;
  [[nodiscard]] runtime_core& home() const noexcept override;
  [[nodiscard]] bool closed() const noexcept { return closed_; }

  [[nodiscard]] collectives& rounds() noexcept {
    starting_ = false;
    return rounds_;
  }
  [[nodiscard]] mesh_events& events() noexcept { return events_; }
  void submit(mesh_ready_operation& op);
  void submit(mesh_peer_operation& op);
  void submit(mesh_close_operation& op);

  /// Pending closes end with `outcome`.
  void abort(std::error_code outcome) noexcept;

 private:
  /// A session to what may be a member.
  struct contact {
    session peer;
    std::optional<unsigned> dialled;
    std::optional<mesh_wire::hello> greeting;
    time_point deadline;  // For being kept.
    asio::cancellation_signal stop;
  };
  using contact_ptr = std::shared_ptr<contact>;

  struct member {
    contact_ptr current;
    session previous;                  // It may still be closing, or hold messages.
    std::uint64_t read_when_lost = 0;  // These two count the messages taken from `previous`.
    std::uint64_t read_when_given = 0;
    unsigned given_in_vain = 0;  // Times that it has been waited for since a message was taken.
    std::optional<std::uint64_t> incarnation;
    time_point up_since;
    std::string trouble = "it has not answered yet";
    back_off pauses;
    bool dialling = false;  // From the pause before an attempt to the end of its greeting.
    bool doubted = false;   // Another process claims the rank, so see who has the address.
    bool left = false;      // It dials if it comes back.
    asio::cancellation_signal stop_dialling;
    list<mesh_peer_operation> waiters;
  };

  template <class... Results>
  class callback;

  mesh_core(const runtime& on, unsigned rank, std::vector<std::string> addresses, listener own);

  [[nodiscard]] static bool has_last_words(const member& other);
  [[nodiscard]] bool ready() const;
  void wake_ready_waiters();
  void warn_of_unread(unsigned rank, const session& dropped) const;

  void accept();
  void dial(unsigned rank);
  void dial_later(unsigned rank);
  [[nodiscard]] bool wants_dial(unsigned rank) const noexcept;
  void note_trouble(unsigned rank, std::string why, bool needs_a_person);

  void meet(session peer, std::optional<unsigned> dialled);
  void await_greeting(const contact_ptr& with);
  void on_hello(const contact_ptr& with, const mesh_wire::hello& theirs);
  void say_hello(const contact& with, unsigned to);
  void refuse(const contact_ptr& with, const std::string& why);
  void end_greeting(const contact_ptr& with);

  void adopt(const contact_ptr& with);
  void await_message(const contact_ptr& with);
  void on_message(unsigned rank, mesh_wire::any message);
  void lose(unsigned rank, std::error_code reason, std::string why, bool settled = false);
  void expel(unsigned rank, std::error_code reason, std::string why);

  void send(const session& to, const std::shared_ptr<const mesh_wire::bytes>& message);
  void send(const session& to, const mesh_wire::any& message);
  void tell(unsigned rank, const mesh_wire::any& message) override;
  void tell_all(const mesh_wire::any& message) override;
  [[nodiscard]] session lane_to(unsigned rank) const override;
  [[nodiscard]] std::string name_of(unsigned rank) const override;

  void on_last_handle() noexcept override;
  /// Each does the next one's work too: drop the sessions, say goodbye, end all activity.
  void let_go() noexcept;
  void leave() noexcept;
  void stop() noexcept;
  void close_sessions();

  runtime runtime_;
  listener listener_;
  std::vector<std::string> addresses_;
  std::string secret_;
  mesh_wire::hello hello_;
  duration greeting_limit_;
  std::vector<member> members_;
  std::list<contact_ptr> greetings_;
  std::size_t down_;
  std::size_t left_ = 0;  // Of those.
  bool starting_ = true;  // The application has yet to wait for all the members, or begin a collective.
  collectives rounds_;
  mesh_events events_;
  list<mesh_ready_operation> ready_waiters_;
  list<mesh_close_operation> closers_;
  std::size_t sessions_closing_ = 0;
  std::error_code close_result_;
  bool closed_ = false;
  std::shared_ptr<mesh_core> self_;  // On behalf of the handles.
};

}  // namespace cofab::detail
