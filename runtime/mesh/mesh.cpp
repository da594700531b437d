// The public handle, and where each of its operations enters the mesh.
#include <map>

#include "mesh/launcher.hpp"
#include "mesh/mesh_core.hpp"
#include "mesh/own_addresses.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
#include "support/random.hpp"
#include "support/text.hpp"

namespace cofab {
namespace {

using detail::mesh_core;
using detail::raise;

static_assert(mesh::max_value_size == detail::mesh_wire::max_value_size);
static_assert(mesh::max_size == detail::mesh_wire::max_members);

mesh_core& mesh_of(const detail::handle& from) { return static_cast<mesh_core&>(from.checked("mesh")); }

void check_rank(unsigned rank, std::size_t size) {
  if (rank >= size) raise(errc::out_of_range, "there is no rank {}: this mesh has ranks 0 to {}", rank, size - 1);
}

std::vector<std::string> checked_list(unsigned rank, const std::vector<std::string>& addresses) {
  if (addresses.empty() || addresses.size() > mesh::max_size) {
    raise(errc::invalid_argument, "a mesh takes 1 to {} addresses, and was given {}", mesh::max_size, addresses.size());
  }
  check_rank(rank, addresses.size());
  std::vector<std::string> list;
  std::map<std::string_view, std::size_t> ranks;
  for (const std::string& given : addresses) {
    const std::string_view address = detail::trimmed(given);
    if (detail::split_address(address).port == 0) {
      raise(errc::invalid_address,
            "rank {}'s address {:?} has port 0, which nobody can dial: listen first, and list "
            "listener::address()",
            list.size(), address);
    }
    if (const auto [first, fresh] = ranks.emplace(address, list.size()); !fresh) {
      raise(errc::invalid_address, "ranks {} and {} both have the address {:?}: give each its own port", first->second,
            list.size(), address);
    }
    list.emplace_back(address);
  }
  return list;
}

std::string fresh_secret() {
  const auto words = detail::random_value<std::array<std::uint64_t, 2>>();
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

listener listen_for_job(const runtime& on, const std::string& host, bool on_one_host, std::string_view secret) {
  const auto listen = [&](const std::string& address) {
    listener made;
    detail::internals::core(made) =
        detail::listener_core::open({&detail::internals::core(on), 1}, address, secret).front();
    return made;
  };
  if (!host.empty()) {
    const bool bare_v6 = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
    listener own = listen(bare_v6 ? "[" + host + "]:0" : host + ":0");
    if (!detail::numeric_address(detail::split_address(own.address())).value().is_wildcard()) return own;
    raise(errc::invalid_address, "the other ranks cannot dial the wildcard {:?}: name one of this host's addresses",
          host);
  }
  for (const detail::interface_address& entry :
       detail::launcher::rank_addresses(detail::interface_addresses(), on_one_host)) {
    try {
      return listen(entry.address.with_port(0).text());
    } catch (const error& failure) {
      // The provider and nics options may rule an address out.
      if (failure.code() != errc::address_not_available && failure.code() != errc::provider_unavailable) throw;
    }
  }
  raise(errc::address_not_available,
        "no NIC in use has an address that the other ranks could dial: check the provider and nics options");
}

std::vector<std::string> exchange_words(const detail::launcher::job& ranks, const std::string& word,
                                        const detail::settings& config) {
  namespace launcher = detail::launcher;
  if (ranks.by == launcher::channel::meeting && ranks.size == 1) return {word};
  const auto patience = 12 * config.connect_timeout;  // Ranks start further apart than a connection takes.
  if (ranks.by == launcher::channel::pmix) return launcher::exchange_by_pmix(word, patience);
  if (ranks.by == launcher::channel::pmi) return launcher::exchange_by_pmi(ranks, word, patience);
  return launcher::exchange_by_meeting(ranks, word, patience, config);
}

void cancel_waiting(detail::operation& op, detail::cancellation /*type*/) {
  complete(static_cast<detail::mesh_operation&>(op).mesh.as<mesh_core>().owner(), op, detail::cancelled());
}

/// Null, and the operation ended, if the mesh is closed.
mesh_core* admit(detail::mesh_operation& op, decltype(op.cancel) cancel = &cancel_waiting) noexcept {
  auto& core = op.mesh.as<mesh_core>();
  op.cancel = cancel;
  if (!core.closed()) return &core;
  complete(core.owner(), op, errc::closed);
  return nullptr;
}

}  // namespace

mesh::mesh(const runtime& on, unsigned rank, const std::vector<std::string>& addresses)
    : mesh(on, rank, addresses, on.listen(checked_list(rank, addresses)[rank])) {}

mesh::mesh(const runtime& on, unsigned rank, const std::vector<std::string>& addresses, listener own) {
  if (own.get_executor() != on.get_executor()) {
    raise(errc::invalid_argument, "the mesh's listener runs on another io_context: make it with the mesh's runtime");
  }
  core_ = mesh_core::open(on, rank, checked_list(rank, addresses), std::move(own));
}

// A step of one task is as likely to be an interactive shell.
bool mesh::launched() noexcept {
  try {
    const auto ranks = detail::launcher::innermost_job();
    return ranks && (ranks->by != detail::launcher::channel::meeting || ranks->size > 1 || ranks->by_torchrun);
  } catch (const std::exception&) {
    return true;  // `from_launcher` says what is wrong.
  }
}

mesh mesh::from_launcher(const runtime& on, const std::string& host) {
  namespace launcher = detail::launcher;
  const std::optional<launcher::job> found = launcher::innermost_job();
  if (!found) {
    raise(
        errc::invalid_argument,
        "no launcher started this process: run it under mpirun, mpiexec, srun or torchrun, or give the mesh a rank and "
        "a list of addresses");
  }
  const launcher::job ranks = found->by == launcher::channel::pmix ? launcher::pmix_job() : *found;
  const detail::settings& config = detail::internals::core(on)->config();

  // Without a secret from the user, each rank makes one to listen with, and all then take rank 0's.
  std::string secret = config.secret.empty() ? fresh_secret() : "";
  const listener own = listen_for_job(on, host, ranks.on_one_host, secret);
  auto& door = detail::internals::core(own).as<detail::listener_core>();
  if (host.empty()) door.offer_every_device();
  std::vector<std::string> addresses =
      exchange_words(ranks, ranks.rank == 0 ? secret + "@" + own.address() : own.address(), config);
  const std::size_t end = addresses.front().find('@');
  if (end == std::string::npos || (end == 0) != secret.empty())
    raise(errc::not_admitted, "only one of ranks 0 and {} has been given a secret: give it to every rank, or to none",
          ranks.rank);
  secret = addresses.front().substr(0, end);
  addresses.front().erase(0, end + 1);
  door.replace_secret(secret);

  mesh made;
  made.core_ = mesh_core::open(on, ranks.rank, checked_list(ranks.rank, addresses), own, std::move(secret));
  return made;
}

unsigned mesh::rank() const { return mesh_of(core_).rank(); }
unsigned mesh::size() const { return static_cast<unsigned>(mesh_of(core_).addresses().size()); }
std::vector<std::string> mesh::addresses() const { return mesh_of(core_).addresses(); }
std::string mesh::missing() const { return mesh_of(core_).missing(); }

session mesh::peer(unsigned rank) const {
  check_rank(rank, size());
  return mesh_of(core_).peer(rank);
}

void mesh::require_other(unsigned rank) const {
  check_rank(rank, size());
  if (rank == this->rank()) raise(errc::out_of_range, "rank {} is this member, which has no session to itself", rank);
}

void mesh::abort() const noexcept {
  if (const detail::handle held = core_) held.as<mesh_core>().abort(errc::closed);
}

void detail::mesh_ready_operation::start() noexcept {
  if (mesh_core* const core = admit(*this)) core->submit(*this);
}

void detail::mesh_peer_operation::start() noexcept {
  if (mesh_core* const core = admit(*this)) core->submit(*this);
}

detail::mesh_events& detail::mesh_events::of(mesh_event_operation& op) noexcept {
  return op.mesh.as<mesh_core>().events();
}

void detail::mesh_event_operation::start() noexcept {
  const auto withdraw = [](operation& base, cancellation /*type*/) {
    auto& self = static_cast<mesh_event_operation&>(base);
    self.mesh.as<mesh_core>().events().cancel(self);
  };
  if (mesh_core* const core = admit(*this, withdraw)) core->events().submit(*this);
}

void detail::collective_operation::start() noexcept {
  const auto withdraw = [](operation& base, cancellation type) {
    auto& self = static_cast<collective_operation&>(base);
    self.mesh.as<mesh_core>().rounds().cancel(self, type);
  };
  if (mesh_core* const core = admit(*this, withdraw)) core->rounds().submit(*this);
}

void detail::mesh_close_operation::start() noexcept {
  cancel = [](operation& base, cancellation type) {
    if (is_terminal(type)) static_cast<mesh_close_operation&>(base).mesh.as<mesh_core>().abort(cancelled());
  };
  mesh.as<mesh_core>().submit(*this);
}

}  // namespace cofab
