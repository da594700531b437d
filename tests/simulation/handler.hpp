// Starts operations under the simulation's checks, some with a deadline and some to be cancelled later.
#pragma once

#include <cofab/within.hpp>

#include "simulation/cluster.hpp"

namespace simulation {

struct outcome {
  std::error_code code;
  cofab::message message{};
  cofab::session session{};
  std::uint64_t number = 0;
  std::string words{};
  bool limited = false;

  [[nodiscard]] bool cancelled() const {
    return code == asio::error::operation_aborted || (limited && code == cofab::errc::timed_out);
  }
};

/// One type for every operation, which keeps the simulation quick to compile.
struct handler {
  using cancellation_slot_type = asio::cancellation_slot;

  std::shared_ptr<cluster::ticket> ticket;
  std::function<void(outcome&)> then;
  bool limited = false;

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return ticket->signal.slot(); }
  void operator()(std::error_code code) const { finish({.code = code}); }
  void operator()(std::error_code code, cofab::message got) const { finish({.code = code, .message = std::move(got)}); }
  void operator()(std::error_code code, cofab::session made) const {
    finish({.code = code, .session = std::move(made)});
  }
  void operator()(std::error_code code, std::uint64_t before) const { finish({.code = code, .number = before}); }
  void operator()(const std::exception_ptr& failure) const {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const cofab::error& cause) {
      return finish({.code = cause.code(), .words = cause.what()});
    }
    finish({.code = {}});
  }

  void finish(outcome done) const {
    done.limited = limited;
    ticket->complete(done.code);
    if (done.code && current().flawless) fail("an operation failed although nothing was wrong:", done.code.message());
    const bool harmless = done.cancelled() || done.code == cofab::errc::access_denied ||
                          done.code == cofab::errc::outcome_unknown || done.code == cofab::errc::message_too_large;
    if (done.code && current().survivable && !harmless) fail("a bystander was hurt:", done.code.message());
    then(done);
  }
};

using gathered = std::vector<std::vector<std::byte>>;

/// Adapts the other completion signatures to the one handler.
struct service_handler : handler {
  std::shared_ptr<gathered> values = std::make_shared<gathered>();
  using handler::operator();

  void operator()(std::error_code code, gathered all) const {
    *values = std::move(all);
    finish({.code = code});
  }
  void operator()(const std::exception_ptr& failure, std::uint64_t result) const {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const std::system_error& cause) {
      return finish({.code = cause.code()});
    }
    finish({.code = {}, .number = result});
  }
};

class issuer {
 public:
  issuer(world& w, cluster& nodes) : w_(w), nodes_(nodes) {}

  handler plain(const char* what, std::size_t node, std::function<void(outcome&)> then, bool cancellable = true) {
    handler made{std::make_shared<cluster::ticket>(nodes_, what, node), std::move(then)};
    if (cancellable) cancellable_[node].push_back(made.ticket);
    all_[node].push_back(made.ticket);
    return made;
  }

  /// Calls `start(token)`.
  template <class Start>
  void operator()(const char* what, std::size_t node, Start start, std::function<void(outcome&)> then,
                  bool cancellable = true) {
    handler made = plain(what, node, std::move(then), cancellable);
    made.limited = cancellable && !calm && !w_.flawless && w_.one_in(12);
    if (made.limited) return start(cofab::within(w_.up_to(duration(20ms)), std::move(made)));
    start(std::move(made));
  }

  void cancel_something(std::size_t node) {
    auto& candidates = cancellable_[node];
    std::erase_if(candidates, [](const auto& ticket) { return ticket.expired(); });
    if (candidates.empty()) return;
    const std::size_t age = std::min<std::size_t>(w_.up_to(std::uint64_t{16}), candidates.size() - 1);
    const auto type = static_cast<asio::cancellation_type>(1U << w_.below(3));
    w_.note("cancel", age);
    candidates[candidates.size() - 1 - age].lock()->cancel(type);
  }

  [[nodiscard]] std::weak_ptr<cluster::ticket> newest(std::size_t node) const { return all_[node].back(); }

  void cancel_newest(std::size_t node) {
    if (const auto newest = cancellable_[node].empty() ? nullptr : cancellable_[node].back().lock())
      newest->cancel(asio::cancellation_type::terminal);
  }

  void cancel_everything(std::size_t node) {
    for (const auto& ticket : std::exchange(all_[node], {})) {
      if (const auto pending = ticket.lock()) pending->cancel(asio::cancellation_type::terminal);
    }
  }

  bool calm = false;

 private:
  world& w_;
  cluster& nodes_;
  std::array<std::vector<std::weak_ptr<cluster::ticket>>, node_count> cancellable_;
  std::array<std::vector<std::weak_ptr<cluster::ticket>>, node_count> all_;
};

}  // namespace simulation
