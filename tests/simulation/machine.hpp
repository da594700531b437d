// A simulated host's NICs and its side of the network.
#pragma once

#include <list>

#include <deque>

#include "link/connected/queue_pair_transport.hpp"
#include "link/packet/staged_domain.hpp"
#include "loop/loop.hpp"
#include "simulation/world.hpp"

namespace simulation {

using cofab::detail::local_span;
using cofab::detail::remote_span;

class machine final : public cofab::detail::network, public std::enable_shared_from_this<machine> {
 public:
  explicit machine(std::size_t number);

  /// Where node `number` listens. No packet ever goes there.
  static std::string address_of(std::size_t number, std::uint16_t port = 1);
  /// Each path is a subnet.
  static cofab::detail::socket_address socket_of(std::size_t number, std::size_t path, std::uint16_t port);
  /// The machine that now has that number, if it is up.
  static std::shared_ptr<machine> numbered(std::size_t number);
  void power_on();

  /// A device has a domain for each path, and software has one for all.
  [[nodiscard]] static std::uint32_t nic_of(std::size_t path) noexcept {
    return current().traits.registers_local_memory ? static_cast<std::uint32_t>(path) : 0;
  }
  [[nodiscard]] std::vector<std::shared_ptr<cofab::detail::domain>> domains() const override;
  std::unique_ptr<cofab::detail::transport> attach(cofab::detail::loop& owner,
                                                   std::shared_ptr<cofab::detail::registry> memory,
                                                   std::size_t member) override;

  /// The memory that a peer names, or nothing if the NIC refuses it.
  [[nodiscard]] std::optional<std::span<std::byte>> resolve(std::uint32_t nic, const remote_span& named,
                                                            bool writing) const;
  /// Checks that our own post may use this memory now.
  void use(std::uint32_t nic, const local_span& memory, bool cofab::detail::usage::* purpose) const;

  /// Holds an acknowledged write back from memory for a while.
  void place_later(const endpoint& through, std::span<std::byte> target, std::vector<std::byte> data);
  /// A later operation of the same queue pair forces them into memory; with none named, closing a key does.
  void place_writes(const endpoint* through, std::uint64_t up_to = UINT64_MAX);

  /// For a provider whose bytes the loop moves, which first obeys what other threads have told it.
  void let_loop_obey() const;

  /// Runs in the loop's next turn, as a completion would be reported.
  void report(std::function<void()> event) const;

  const std::size_t index;
  time_point frozen_until;
  bool vanished = false;  // Its peers are not told that its links have closed.
  std::map<std::uint16_t, cofab::detail::request_handler> listeners;

 private:
  class transport;
  class nic_domain;
  struct registered {
    std::uint32_t nic;
    std::span<std::byte> memory;
    cofab::detail::usage purpose;
    std::uint64_t base;
  };

  struct unplaced_write {
    std::uint64_t number;
    const endpoint* through;
    std::span<std::byte> target;
    std::vector<std::byte> data;
  };

  std::list<unplaced_write> unplaced_;
  std::uint64_t last_write_ = 0;
  std::map<std::uint64_t, registered> keys_;
  std::map<std::uint64_t, registered> local_keys_;
  std::array<std::vector<std::uint64_t>, most_paths> freed_keys_;
  std::uint64_t last_key_ = 0;
  std::shared_ptr<cofab::detail::staged_domain> staged_;  // The one domain, if connectionless.
  transport* attached_ = nullptr;
};

}  // namespace simulation
