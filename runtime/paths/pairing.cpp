#include "paths/pairing.hpp"

#include <algorithm>

#include "protocol/handshake.hpp"

namespace cofab::detail {

std::vector<nic_address> one_for_each_interface(std::span<const nic_address> all, const socket_address& first) {
  const auto own = std::ranges::find_if(all, [&](const nic_address& next) { return next.address.same_host(first); });
  if (own == all.end()) return {};
  std::vector<nic_address> chosen{*own};
  for (const nic_address& next : all) {
    const bool is_new = std::ranges::find(chosen, next.name, &nic_address::name) == chosen.end();
    if (is_new && next.address.family() == own->address.family() && chosen.size() < protocol::most_rails)
      chosen.push_back(next);
  }
  return chosen;
}

std::vector<path> pair_up(const path& first, std::span<const nic_address> ours, std::span<const socket_address> theirs,
                          bool named) {
  const auto is_ours = [ours](const socket_address& address) {
    return std::ranges::any_of(ours, [&](const nic_address& own) { return own.address.same_host(address); });
  };
  std::vector<path> near;
  std::vector<path> rest;
  for (const socket_address& remote : theirs) {
    const auto refuse = [&](const char* why) {
      rest.push_back({.local = {}, .remote = remote, .refused = true, .reason = why});
    };
    // Such as a container bridge's, which is the same on every host.
    if (is_ours(remote) && !is_ours(first.remote)) {
      refuse("this host has that address too");
      continue;
    }
    const auto on_subnet = [&](const nic_address& own) { return own.address.same_subnet(remote, own.prefix); };
    const bool is_near = std::ranges::any_of(ours, on_subnet);
    if (!is_near && remote.same_host(first.remote)) continue;
    if (!is_near && !named) refuse("no interface in use is on its subnet; to reach it by a route, name some in nics");
    for (const nic_address& own : ours) {
      const bool is_first = own.address.same_host(first.local) && remote.same_host(first.remote);
      if (!is_first && (is_near ? on_subnet(own) : named && own.address.family() == remote.family()))
        (is_near ? near : rest).push_back({.local = own.address, .remote = remote, .has_carrier = own.has_carrier});
    }
  }
  near.insert(near.end(), rest.begin(), rest.end());
  return near;
}

}  // namespace cofab::detail
