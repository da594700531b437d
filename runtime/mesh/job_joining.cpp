#include "mesh/job_joining.hpp"

#include "mesh/mesh_core.hpp"
#include "mesh/own_addresses.hpp"
#include "session/listener_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {
namespace {

std::string fresh_secret() {
  const auto words = random_value<std::array<std::uint64_t, 2>>();
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

listener listen_for_job(const runtime& on, const job_joining::preparation& prepared, std::string_view secret) {
  const auto listen = [&](std::vector<socket_address> choices) {
    listener made;
    internals::core(made) = listener_core::open({&internals::core(on), 1}, std::move(choices), secret).front();
    return made;
  };
  if (!prepared.host.empty()) return listen(prepared.host);
  for (const interface_address& entry : launcher::rank_addresses(interface_addresses(), prepared.ranks.on_one_host)) {
    try {
      return listen({entry.address.with_port(0)});
    } catch (const error& failure) {
      // The provider and nics options may rule an address out.
      if (failure.code() != errc::address_not_available && failure.code() != errc::provider_unavailable) throw;
    }
  }
  raise(errc::address_not_available,
        "no NIC in use has an address that the other ranks could dial: check the provider and nics options");
}

std::vector<std::string> exchange_words(const launcher::job& ranks, const std::string& word, const settings& config) {
  if (ranks.by == launcher::channel::meeting && ranks.size == 1) return {word};
  const auto patience = 12 * config.connect_timeout;  // Ranks start further apart than a connection takes.
  if (ranks.by == launcher::channel::pmix) return launcher::exchange_by_pmix(word, patience);
  if (ranks.by == launcher::channel::pmi) return launcher::exchange_by_pmi(ranks, word, patience);
  return launcher::exchange_by_meeting(ranks, word, patience, config);
}

}  // namespace

job_joining::preparation job_joining::prepare(const std::string& host) {
  const std::optional<launcher::job> found = launcher::innermost_job();
  if (!found) {
    raise(
        errc::invalid_argument,
        "no launcher started this process: run it under mpirun, mpiexec, srun or torchrun, or give the mesh a rank and "
        "a list of addresses");
  }
  preparation made{found->by == launcher::channel::pmix ? launcher::pmix_job() : *found, {}};
  if (host.empty()) return made;
  const bool bare_v6 = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
  made.host = resolve_address(split_address(bare_v6 ? "[" + host + "]:0" : host + ":0"));
  if (std::ranges::none_of(made.host, &socket_address::is_wildcard)) return made;
  raise(errc::invalid_address, "the other ranks cannot dial the wildcard {:?}: name one of this host's addresses",
        host);
}

job_joining::job_joining(const runtime& on, const preparation& prepared)
    : runtime_(on),
      ranks_(prepared.ranks),
      secret_(internals::core(on)->config().secret.empty() ? fresh_secret() : ""),
      listener_(listen_for_job(on, prepared, secret_)) {
  auto& door = internals::core(listener_).as<listener_core>();
  if (prepared.host.empty()) door.offer_every_device();
  door.await_secret();  // A rank whose exchange ends first dials with a secret that this one does not know yet.
}

std::function<std::vector<std::string>()> job_joining::exchange() const {
  const std::string word = ranks_.rank == 0 ? secret_ + "@" + listener_.address() : listener_.address();
  return std::bind_front(&exchange_words, ranks_, word, internals::core(runtime_)->config());
}

mesh job_joining::finish(std::vector<std::string> words) const {
  const std::size_t end = words.front().find('@');
  if (end == std::string::npos || (end == 0) != secret_.empty()) {
    raise(errc::not_admitted, "only one of ranks 0 and {} has been given a secret: give it to every rank, or to none",
          ranks_.rank);
  }
  std::string shared_secret = words.front().substr(0, end);
  words.front().erase(0, end + 1);
  internals::core(listener_).as<listener_core>().replace_secret(shared_secret);

  mesh made;
  internals::core(made) =
      mesh_core::open(runtime_, ranks_.rank, checked_members(ranks_.rank, words), listener_, std::move(shared_secret));
  return made;
}

}  // namespace cofab::detail
