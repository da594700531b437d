#include "mesh/own_addresses.hpp"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

namespace cofab::detail::launcher {
namespace {

/// Looks through bonds, VLANs and bridges to the interfaces beneath them.
bool has_beneath(const std::filesystem::path& interface, const char* entry) {
  std::error_code unreadable;
  if (std::filesystem::exists(interface / entry, unreadable)) return true;
  return std::ranges::any_of(std::filesystem::directory_iterator(interface, unreadable), [entry](const auto& next) {
    return next.path().filename().native().starts_with("lower_") && has_beneath(next.path(), entry);
  });
}

// Each line begins with an interface, and has its destination's mask in the eighth column.
std::set<std::string> with_default_route(const std::filesystem::path& table) {
  std::set<std::string> names;
  std::ifstream routes(table);
  for (std::string line; std::getline(routes, line);) {
    std::istringstream words(line);
    const std::vector<std::string> columns(std::istream_iterator<std::string>(words), {});
    if (columns.size() > 7 && columns[7] == "00000000") names.insert(columns[0]);
  }
  return names;
}

}  // namespace

std::vector<interface_address> rank_addresses(std::vector<interface_address> found, bool on_one_host,
                                              const host_description& host) {
  std::erase_if(found, [on_one_host](const interface_address& entry) {
    return entry.address.is_link_local() || (entry.loopback && !on_one_host);
  });
  const std::set<std::string> routed = with_default_route(host.routes);
  std::map<std::string, std::array<bool, 6>> flaws;
  for (const interface_address& entry : found) {
    const std::string name = entry.name.substr(0, entry.name.find(':'));  // Without an alias.
    const std::filesystem::path described = host.interfaces / name;
    std::error_code unreadable;
    flaws[entry.name] = {!entry.has_carrier,
                         !has_beneath(described, "device/infiniband"),
                         !entry.loopback,
                         !routed.contains(name),
                         !has_beneath(described, "device"),
                         std::filesystem::exists(described / "bridge", unreadable)};
  }
  std::ranges::stable_sort(found, {}, [&flaws](const interface_address& entry) {
    return std::pair(flaws.at(entry.name), entry.address.family());
  });
  return found;
}

}  // namespace cofab::detail::launcher
