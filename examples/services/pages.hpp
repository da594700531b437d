// What page_store's clients and servers agree on. A call lends one page for each of its keys.
#pragma once

#include <cofab/cofab.hpp>

namespace pages {

namespace rpc = cofab::rpc;
using namespace std::chrono_literals;

constexpr std::size_t page_size = 4096;

using key = std::uint64_t;
using keys = std::vector<key>;
/// For each key asked for, 1 if its page was there.
using hits = std::vector<std::uint8_t>;

constexpr rpc::method<keys> put_pages("put", rpc::repeat::safe);
constexpr rpc::method<keys, hits> get_pages("get", rpc::repeat::safe);

/// Pages that are put together are got together, so the first one's key chooses the replica for them all.
inline rpc::call_options on_replica_of(const keys& names, rpc::loan lent = {}) {
  rpc::call_options options(std::move(lent));
  options.key = std::to_string(names.front());
  return options;
}

}  // namespace pages
