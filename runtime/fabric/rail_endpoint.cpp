#include "fabric/rail_endpoint.hpp"

#include <algorithm>

#include "link/rail_link.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {
namespace {

// Where each entry pins a packet. A rail receives only the provider's handshake, and keeps a few entries to answer it.
constexpr std::size_t lean_posts = 48;
constexpr std::size_t lean_spare_entries = 16;

// A domain has one address family, and IPv4 is the likelier to be dialled.
info_ptr offer_with_rma(const candidate& chosen) {
  const fi_info& like = *chosen.info;
  const info_ptr hints = connectionless_hints(like.fabric_attr->prov_name);
  hints->caps |= FI_RMA;
  hints->domain_attr->mr_mode &= ~FI_MR_ENDPOINT;  // A region must outlive its rails.
  const info_ptr all = query(*hints);
  const fi_info* best = nullptr;
  for (const fi_info* next = all.get(); next; next = next->next) {
    const bool same = std::string_view(next->domain_attr->name) == like.domain_attr->name &&
                      std::string_view(next->fabric_attr->name) == like.fabric_attr->name;
    if (same && (!best || (best->addr_format != FI_SOCKADDR_IN && next->addr_format == FI_SOCKADDR_IN))) best = next;
  }
  if (!best) return nullptr;
  info_ptr offer = like_chosen(duplicate(*best), chosen);
  if (chosen.row.refuses_posts_half_way) offer->tx_attr->iov_limit = offer->tx_attr->rma_iov_limit = 1;
  return offer;
}

// FI_OPT_EFA_EMULATED_READ and _WRITE, which 1.17's headers lack. Emulated RMA checks only its first packet's key.
bool efa_emulates(const nic& on) {
  constexpr int first_option = -(0xefa << 16);
  const info_ptr info = duplicate(on.info());
  const auto probe =
      open<fid_ep>("fi_endpoint", [&](auto out) { return fi_endpoint(on.handle(), &*info, out, nullptr); });
  return std::ranges::any_of(std::array{first_option + 1, first_option + 2}, [&probe](int option) {
    bool emulated = true;
    std::size_t size = sizeof emulated;
    return fi_getopt(&probe->fid, FI_OPT_ENDPOINT, option, &emulated, &size) != 0 || emulated;
  });
}

}  // namespace

std::shared_ptr<rail_device> rail_device::open(const candidate& chosen, const settings& config) {
  using enum quirks::checks_keys;
  const quirks& row = chosen.row;
  if (config.max_rails == 0 || row.device_checks_keys == no) return nullptr;
  if (row.device_checks_keys == but_not_rights)
    raise(errc::not_supported, "before libfabric 2.5, peers could read and write all that is registered");
  if (row.endpoints_admit_anyone && (!config.secret.empty() || !config.trust_network))
    raise(errc::not_supported, "its endpoints would ignore a secret, so they need trust_network and no secret");
  info_ptr info = row.fabric_without_rails == chosen.info->fabric_attr->name ? nullptr : offer_with_rma(chosen);
  if (!info) raise(errc::not_supported, "it has no RMA that confirms a write");
  auto made = std::make_shared<rail_device>();
  made->on = nic::open({std::move(info), row, chosen.addresses, chosen.interfaces});
  if (const std::string& hazard = made->on->traits().exposure_hazard; !hazard.empty())
    raise(errc::not_supported, "{}", hazard);
  if (row.device_checks_keys == unless_efa_emulates && efa_emulates(*made->on))
    raise(errc::not_supported, "the provider emulates its RMA");
  return made;
}

bool rail_device::serves(const socket_address& local) const {
  const socket_address own = socket_address_of(on->info());
  return !own.valid() || (own.family() == local.family() && on->serves(local));
}

std::size_t rail_endpoint::pinned_bytes(const quirks& row) noexcept {
  return pinned_by_provider(row, lean_posts + (2 * lean_spare_entries));
}

std::size_t rail_endpoint::most_posts(const quirks& row) noexcept {
  return row.pinned_per_entry != 0 ? lean_posts : max_transfer_posts;
}

rail_endpoint::rail_endpoint(const nic& on, const socket_address& local)
    : errors(on), addresses(open_address_table(on, 0)), completions(on, max_transfer_posts, true) {
  const info_ptr info =
      socket_address_of(on.info()).valid() ? with_addresses(on.info(), local, {}) : duplicate(on.info());
  const bool lean = on.row().pinned_per_entry != 0;
  info->tx_attr->size = std::min(info->tx_attr->size, lean ? lean_posts + lean_spare_entries : max_transfer_posts);
  info->rx_attr->size = std::min(info->rx_attr->size, lean ? lean_spare_entries : max_transfer_posts);
  endpoint = open_plain_endpoint(on, *info, *addresses, *completions.queue, errors);
}

}  // namespace cofab::detail::fabric
