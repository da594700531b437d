// The public handle, and where each of its operations enters the mesh.
#include <map>

#include "mesh/job_joining.hpp"
#include "mesh/mesh_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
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

std::vector<std::string> detail::checked_members(unsigned rank, const std::vector<std::string>& addresses) {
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

mesh::mesh(const runtime& on, unsigned rank, const std::vector<std::string>& addresses)
    : mesh(on, rank, addresses, on.listen(detail::checked_members(rank, addresses)[rank])) {}

mesh::mesh(const runtime& on, unsigned rank, const std::vector<std::string>& addresses, listener own) {
  if (own.get_executor() != on.get_executor()) {
    raise(errc::invalid_argument, "the mesh's listener runs on another io_context: make it with the mesh's runtime");
  }
  core_ = mesh_core::open(on, rank, detail::checked_members(rank, addresses), std::move(own));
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
  const detail::job_joining joining(on, detail::job_joining::prepare(host));
  return joining.finish(joining.exchange()());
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

void mesh::abort() const {
  if (!core_) return;
  const detail::handle held(&core_.checked("mesh"));
  held.as<mesh_core>().abort(errc::closed);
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

void detail::broadcast_operation::start() noexcept {
  auto& core = mesh.as<mesh_core>();
  if (!core.closed()) part = std::make_shared<broadcast_part>(core.home(), core.rank(), core.addresses().size(), *this);
  collective_operation::start();
}

std::tuple<std::exception_ptr> detail::broadcast_operation::take() noexcept {
  if (!result) return {};
  return {
      std::make_exception_ptr(error(result, "the broadcast failed: " + (cause.empty() ? result.message() : cause)))};
}

void detail::mesh_close_operation::start() noexcept {
  cancel = [](operation& base, cancellation type) {
    if (is_terminal(type)) static_cast<mesh_close_operation&>(base).mesh.as<mesh_core>().abort(cancelled());
  };
  mesh.as<mesh_core>().submit(*this);
}

}  // namespace cofab
