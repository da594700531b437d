#include "memory/registry.hpp"

#include <sys/resource.h>

#include <algorithm>

#include "memory/claim_table.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {
namespace {

std::string memlock_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? "unlimited" : fmt::format("{} bytes", limit.rlim_cur);
}

}  // namespace

bool registry::can_spare(std::uint32_t nic, std::size_t size) const noexcept {
  return pinned_.used() + size <= std::min(pinned_.limit(), traits(nic).most_locked) / 4;
}

registry::registry(std::vector<std::shared_ptr<domain>> domains, const settings& config)
    : domains_(std::move(domains)),
      incarnation_(random_value<std::uint64_t>()),
      native_atomics_(std::ranges::all_of(domains_,
                                          [&config](const auto& nic) {
                                            return nic->traits().native_atomics &&
                                                   config.native_atomics.value_or(nic->traits().atomics_exclude_all);
                                          })),
      gpus_(domains_, config.gpu_direct),
      pinned_(config.max_pinned_bytes),
      spare_(std::min(std::size_t{512} << 20U, config.max_pinned_bytes / 4)) {
  const auto recycling = static_cast<std::size_t>(
      std::ranges::count_if(domains_, [](const auto& nic) { return nic->traits().keys_recycle; }));
  if (recycling != 0) claims_ = std::make_unique<claim_table>(*this);
  if (domains_.size() > protocol::max_keys - std::min(recycling, protocol::max_keys)) {
    raise(errc::limit_reached,
          "{} domains would be open, and a remote_region holds keys for at most {}: on this provider each thread of a "
          "group has a domain, so run fewer threads",
          domains_.size(), protocol::max_keys - std::min(recycling, protocol::max_keys));
  }
}

registry::~registry() = default;

void registry::add(pin_cache& cache) {
  const std::scoped_lock lock(caches_mutex_);
  caches_.push_back(cache);
}

void registry::remove(pin_cache& cache) noexcept {
  const std::scoped_lock lock(caches_mutex_);
  cache.unlink();
}

void registry::empty_caches() noexcept {
  const std::scoped_lock lock(caches_mutex_);
  for (pin_cache& cache : caches_) cache.release_idle();
}

budget::ticket registry::reserve(std::size_t bytes) {
  budget::ticket share = pinned_.take(bytes);
  if (!share) {
    empty_caches();
    share = pinned_.take(bytes);
  }
  if (!share) {
    raise(errc::limit_reached,
          "{} more bytes cannot be pinned: {} are, and max_pinned_bytes is {}; release some regions, or raise it",
          bytes, pinned_.used(), pinned_.limit());
  }
  return share;
}

std::unique_ptr<registration> registry::register_with(std::uint32_t nic, std::span<const std::byte> memory,
                                                      usage purpose) {
  const domain_traits& about = traits(nic);
  if ((purpose.remote_read || purpose.remote_write) && !about.exposure_hazard.empty()) {
    raise(errc::not_supported, "memory cannot be exposed on {}: {}", about.name, about.exposure_hazard);
  }
  const auto attempt = [&] {
    const std::shared_lock lock(keys_mutex_);
    return domains_[nic]->register_memory(memory, purpose);
  };
  try {
    return attempt();
  } catch (const std::system_error& failure) {
    if (purpose.exported) {
      raise(errc::registration_failed,
            "the NIC refused the dmabuf ({}): the GPU's BAR1 may be full, or the kernel or the NIC's driver too old",
            failure.code().message());
    }
    empty_caches();
  }
  try {
    return attempt();
  } catch (const std::system_error& failure) {
    const int code = failure.code().value();
    if (code != ENOMEM && code != EPERM) {
      raise(errc::registration_failed,
            "fi_mr_reg of {} bytes on {} failed with {} ({}): check that all of the memory is mapped and writable",
            memory.size(), about.name, -code, failure.code().message());
    }
    raise(
        errc::registration_failed,
        "fi_mr_reg of {} bytes on {} failed with {} ({}): {} other bytes are pinned and the memlock limit is {}, "
        "against "
        "which a region counts once for each RDMA NIC in use ({}); raise it with ulimit -l, in "
        "/etc/security/limits.conf, with LimitMEMLOCK=infinity under systemd, or with --ulimit memlock=-1 under Docker",
        memory.size(), about.name, -code, failure.code().message(),
        pinned_.used() - std::min(pinned_.used(), memory.size()), memlock_limit(),
        std::ranges::count_if(domains_, [](const auto& next) { return next->traits().registration_pins; }));
  }
}

std::unique_ptr<registration> registry::register_region(std::uint32_t nic, std::span<const std::byte> memory,
                                                        usage purpose) {
  const domain_traits& about = traits(nic);
  if (purpose.remote_write && !purpose.remote_read && !about.write_only_hazard.empty())
    raise(errc::not_supported, "memory cannot be exposed only for writing on {}: {}", about.name,
          about.write_only_hazard);
  auto made = register_with(nic, memory, purpose);
  ++region_registrations_;
  return made;
}

pinned registry::pin(std::uint32_t nic, std::span<const std::byte> memory, usage purpose) {
  pinned made{reserve(memory.size()), nullptr, nic, memory, purpose};
  if (purpose.remote_write || traits(nic).registers_local_memory)
    made.registered = register_internal(nic, memory, purpose);
  return made;
}

const registration& registry::extend(pinned& known, std::uint32_t nic) {
  if (nic == known.nic) return *known.registered;
  known.elsewhere.resize(nics());
  if (!known.elsewhere[nic]) known.elsewhere[nic] = register_internal(nic, known.memory, known.purpose);
  return *known.elsewhere[nic];
}

std::unique_ptr<registration> registry::register_internal(std::uint32_t nic, std::span<const std::byte> memory,
                                                          usage purpose) {
  auto made = register_with(nic, memory, purpose);
  ++internal_registrations_;
  return made;
}

bool registry::disarm(std::uint32_t nic, std::unique_ptr<registration>& known,
                      std::span<const std::byte> memory) noexcept {
  const std::scoped_lock lock(keys_mutex_);
  const std::uint64_t key = std::exchange(known, nullptr)->key;
  if (!traits(nic).keys_recycle) return true;
  try {
    known = domains_[nic]->register_memory(memory, {});
    return known->key == key;
  } catch (const std::exception&) {
    return false;
  }
}

void registry::publish(std::uint64_t region, const exposure& exposed) {
  const std::scoped_lock lock(mutex_);
  published_.emplace(region, exposed);
}

void registry::withdraw(std::uint64_t region) noexcept {
  const std::scoped_lock lock(mutex_);
  published_.erase(region);
}

std::optional<exposure> registry::find(std::uint64_t region) {
  const std::scoped_lock lock(mutex_);
  const auto found = published_.find(region);
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

void registry::join(std::shared_ptr<revocation_subscriber> subscriber) {
  const std::scoped_lock lock(mutex_);
  subscribers_.push_back(std::move(subscriber));
}

std::vector<std::shared_ptr<revocation_subscriber>> registry::subscribers() {
  const std::scoped_lock lock(mutex_);
  return subscribers_;
}

}  // namespace cofab::detail
