#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "link/domain.hpp"
#include "memory/budget.hpp"
#include "support/settings.hpp"

namespace cofab::detail {

class revocation_party;

/// Memory that a NIC knows for the runtime's own purposes, with its share of the pinned bytes.
struct pinned {
  budget::ticket share;
  std::unique_ptr<registration> registered;  // Null where the domain needs none.

  [[nodiscard]] void* descriptor() const noexcept { return registered ? registered->descriptor : nullptr; }
};

/// The domains and the memory registered with them, shared by the runtimes of a group. Any thread may use it.
class registry {
 public:
  registry(std::vector<std::shared_ptr<domain>> domains, const settings& config);

  [[nodiscard]] std::uint32_t nics() const noexcept { return static_cast<std::uint32_t>(domains_.size()); }
  [[nodiscard]] const domain_traits& traits(std::uint32_t nic) const noexcept { return domains_[nic]->traits(); }
  /// Tells this process's regions from those of the one before a restart.
  [[nodiscard]] std::uint64_t incarnation() const noexcept { return incarnation_; }
  /// Whether every NIC does atomics itself. Otherwise none may, since a NIC's and a CPU's do not exclude each other.
  [[nodiscard]] bool native_atomics() const noexcept { return native_atomics_; }

  /// These three throw cofab::error.
  budget::ticket reserve(std::size_t bytes);
  std::unique_ptr<registration> register_region(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);
  pinned pin(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);

  [[nodiscard]] std::size_t pinned_bytes() const noexcept { return pinned_.used(); }
  [[nodiscard]] std::size_t most_pinned_bytes() const noexcept { return pinned_.limit(); }
  [[nodiscard]] std::uint64_t region_registrations() const noexcept { return region_registrations_; }
  [[nodiscard]] std::uint64_t internal_registrations() const noexcept { return internal_registrations_; }

  /// The regions on which peers may ask for atomics.
  void publish(std::uint64_t region, std::span<std::byte> memory);
  void withdraw(std::uint64_t region) noexcept;
  [[nodiscard]] std::optional<std::span<std::byte>> find(std::uint64_t region);

  void join(std::shared_ptr<revocation_party> party);
  [[nodiscard]] std::vector<std::shared_ptr<revocation_party>> parties();

 private:
  std::unique_ptr<registration> register_with(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);

  std::vector<std::shared_ptr<domain>> domains_;
  std::uint64_t incarnation_;
  bool native_atomics_;
  budget pinned_;
  std::atomic<std::uint64_t> region_registrations_ = 0;
  std::atomic<std::uint64_t> internal_registrations_ = 0;

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::span<std::byte>> published_;
  std::vector<std::shared_ptr<revocation_party>> parties_;
};

}  // namespace cofab::detail
