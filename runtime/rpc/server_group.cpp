#include <cofab/rpc/server_group.hpp>
#include <cofab/within.hpp>

#include <asio/redirect_error.hpp>
#include <asio/signal_set.hpp>

#include <csignal>

#include "rpc/server_core.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {

/// The servers. Only its own thread touches the count of one's handles, and so each is let go of there.
struct server_set {
  struct member {
    std::shared_ptr<loop> home;
    server served;

    [[nodiscard]] server_core& core() const noexcept { return internals::core(served).as<server_core>(); }
  };

  server_set() = default;
  server_set(const server_set&) = delete;
  server_set& operator=(const server_set&) = delete;
  ~server_set() {
    for (std::shared_ptr<member>& next : members) {
      const std::shared_ptr<loop> home = next->home;
      home->post([last = std::move(next)] {});
    }
  }

  std::vector<std::shared_ptr<member>> members;
};

namespace {

/// Ends the wait once every server has drained, or once it is cancelled.
class group_drain {
 public:
  group_drain(std::size_t servers, std::unique_ptr<remote_waiter> waiter) noexcept
      : left_(servers), waiter_(std::move(waiter)) {}

  void on_drained() {
    if (--left_ == 0) finish({});
  }
  void finish(std::error_code result) {
    if (!finished_.exchange(true)) std::exchange(waiter_, nullptr)->finish(result);
  }

 private:
  std::atomic<std::size_t> left_;
  std::atomic<bool> finished_ = false;
  std::unique_ptr<remote_waiter> waiter_;
};

/// One server's part in that.
struct member_drain final : drain_operation {
  member_drain(handle of, std::shared_ptr<group_drain> in) noexcept
      : drain_operation(std::move(of)), whole(std::move(in)) {
    finish = [](operation& base, bool invoke) {
      const std::unique_ptr<member_drain> self(static_cast<member_drain*>(&base));
      if (invoke) self->whole->on_drained();
    };
  }

  std::shared_ptr<group_drain> whole;
};

asio::awaitable<void> drain_at_signal(server_group servers, std::chrono::milliseconds grace, bool& drained) {
  asio::signal_set signals(servers[0].get_executor(), SIGTERM, SIGINT);
  signals.async_wait([servers](const asio_code& failure, int /*signal*/) {
    if (!failure) servers.async_drain([](const asio_code& /*result*/) {});
  });
  co_await servers[0].async_wait_draining();
  asio_code late;
  auto limit = within(grace, asio::redirect_error(default_token(), late));
  co_await servers.async_drain(limit);
  drained = !late;
  servers.close();
}

asio::awaitable<void> only_serve() { co_return; }

}  // namespace

std::function<void()> start_drain(const server_set& servers, std::unique_ptr<remote_waiter> waiter,
                                  asio::cancellation_slot awaited_in) {
  const auto whole = std::make_shared<group_drain>(servers.members.size(), std::move(waiter));
  const auto begin = [whole](const server_set::member& on, asio::cancellation_slot slot, bool for_handler) {
    auto& part = *new member_drain(internals::core(on.served), whole);
    part.awaited_in = slot;
    part.for_handler = for_handler;
    part.start();
    return part.for_handler;
  };
  // This thread's server goes first, as only it can tell whether a handler is asking.
  const auto here = std::ranges::find_if(
      servers.members, [](const auto& next) { return next->served.get_executor().running_in_this_thread(); });
  const bool for_handler = here != servers.members.end() && begin(**here, awaited_in, false);
  for (auto next = servers.members.begin(); next != servers.members.end(); ++next) {
    if (next != here) (*next)->home->post([begin, on = *next, for_handler] { begin(*on, {}, for_handler); });
  }
  return [pending = std::weak_ptr(whole)] {
    if (const auto still = pending.lock()) still->finish(cancelled());
  };
}

}  // namespace detail

server_group::server_group(runtime_group& on, const server_options& settings) : group_(&on) {
  on.require_not_run("server_group's constructor");
  const auto limits = std::make_shared<detail::ledger>(on.size());
  const auto made = std::make_shared<detail::server_set>();
  for (std::size_t index = 0; index < on.size(); ++index) {
    const auto core = std::make_shared<detail::server_core>(on[index], settings);
    made->members.push_back(std::make_shared<detail::server_set::member>(detail::server_set::member{
        core->owner().shared_from_this(), detail::internals::make<server>(core->open(limits))}));
  }
  servers_ = made;
}

const server& server_group::operator[](std::size_t index) const {
  const std::size_t count = servers_->members.size();
  if (index >= count)
    detail::raise(errc::out_of_range, "there is no server {}: this group has 0 to {}", index, count - 1);
  return servers_->members[index]->served;
}

std::string server_group::serve(const std::string& address, const listen_options& how) const {
  group_->require_not_run("server_group::serve");
  const std::vector<listener> listeners = group_->listen(address, how);
  for (std::size_t index = 0; index < listeners.size(); ++index) (*this)[index].serve(listeners[index]);
  return listeners.front().address();
}

bool server_group::run(std::chrono::milliseconds grace) const {
  bool drained = false;
  group_->run([&](std::size_t index) {
    return index == 0 ? detail::drain_at_signal(*this, grace, drained) : detail::only_serve();
  });
  return drained;
}

void server_group::close() const {
  for (const auto& next : servers_->members) next->home->post([next] { next->served.close(); });
}

server_stats server_group::stats() const {
  server_stats total;
  for (const auto& next : servers_->members) next->core().add_stats(total);
  return total;
}

}  // namespace cofab::rpc
