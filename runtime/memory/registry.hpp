#pragma once

#include <mutex>
#include <optional>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include <cofab/detail/list.hpp>

#include "memory/budget.hpp"
#include "memory/domain.hpp"
#include "memory/gpu_paths.hpp"
#include "support/settings.hpp"

namespace cofab::detail {

class claim_table;
class gpu_region;
class revocation_subscriber;

/// Memory that a NIC knows for the runtime's own purposes, with its share of the pinned bytes.
struct pinned {
  budget::ticket share;
  std::unique_ptr<registration> registered;  // Null where the domain needs none.
  std::uint32_t nic = 0;
  std::span<const std::byte> memory{};
  usage purpose{};
  std::vector<std::unique_ptr<registration>> elsewhere{};  // By NIC, as `registry::extend` makes them.

  [[nodiscard]] void* local_key() const noexcept { return registered ? registered->local_key : nullptr; }
};

/// What a peer's record may do to a region, which it names by its id.
struct exposure {
  std::span<std::byte> memory;
  bool readable = false;
  bool writable = false;
  bool atomics = false;
  // GPU memory has these two in place of those.
  bool loadable = false;
  bool storable = false;
  gpu_region* on_gpu = nullptr;
};

/// Keeps pinned memory that it can do without.
class pin_cache : public list_node {
 public:
  /// Called on any thread.
  virtual void release_idle() noexcept = 0;

 protected:
  ~pin_cache() = default;
};

/// The domains and the memory registered with them, shared by the runtimes of a group. Any thread may use it.
class registry {
 public:
  /// Throws errc::limit_reached for more domains than a descriptor can name.
  registry(std::vector<std::shared_ptr<domain>> domains, const settings& config);
  registry(const registry&) = delete;
  registry& operator=(const registry&) = delete;
  ~registry();

  [[nodiscard]] std::uint32_t nics() const noexcept { return static_cast<std::uint32_t>(domains_.size()); }
  [[nodiscard]] const domain_traits& traits(std::uint32_t nic) const noexcept { return domains_[nic]->traits(); }
  /// Tells this process's regions from those of the one before a restart.
  [[nodiscard]] std::uint64_t incarnation() const noexcept { return incarnation_; }
  /// Whether every NIC does atomics itself. Otherwise none may, since a NIC's and a CPU's do not exclude each other.
  [[nodiscard]] bool native_atomics() const noexcept { return native_atomics_; }

  /// Null unless a NIC recycles keys.
  [[nodiscard]] claim_table* claims() const noexcept { return claims_.get(); }

  [[nodiscard]] gpu_paths& gpus() noexcept { return gpus_; }

  /// An empty ticket at the limit.
  budget::ticket try_reserve(std::size_t bytes) noexcept { return pinned_.take(bytes); }
  /// These five empty the caches before they give up, and then throw cofab::error.
  budget::ticket reserve(std::size_t bytes);
  std::unique_ptr<registration> register_region(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);
  pinned pin(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);
  /// The registration of memory that has one, on its own NIC or another.
  const registration& extend(pinned& known, std::uint32_t nic);
  std::unique_ptr<registration> register_internal(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);

  /// Replaces a registration of this memory with one that allows nothing. Returns whether that has the same key, or the
  /// NIC never gives a key again.
  bool disarm(std::uint32_t nic, std::unique_ptr<registration>& known, std::span<const std::byte> memory) noexcept;

  void add(pin_cache& cache);
  void remove(pin_cache& cache) noexcept;
  /// What the caches may keep between them of memory that is not in use.
  budget& spare_bytes() noexcept { return spare_; }

  [[nodiscard]] std::size_t pinned_bytes() const noexcept { return pinned_.used(); }
  [[nodiscard]] std::size_t most_pinned_bytes() const noexcept { return pinned_.limit(); }
  /// Whether that many more bytes on that NIC would leave most of what may be pinned free.
  [[nodiscard]] bool can_spare(std::uint32_t nic, std::size_t size) const noexcept;
  [[nodiscard]] std::uint64_t region_registrations() const noexcept { return region_registrations_; }
  [[nodiscard]] std::uint64_t internal_registrations() const noexcept { return internal_registrations_; }

  /// The regions that peers may name in records.
  void publish(std::uint64_t region, const exposure& exposed);
  void withdraw(std::uint64_t region) noexcept;
  [[nodiscard]] std::optional<exposure> find(std::uint64_t region);

  void join(std::shared_ptr<revocation_subscriber> subscriber);
  [[nodiscard]] std::vector<std::shared_ptr<revocation_subscriber>> subscribers();

 private:
  void empty_caches() noexcept;
  std::unique_ptr<registration> register_with(std::uint32_t nic, std::span<const std::byte> memory, usage purpose);

  std::vector<std::shared_ptr<domain>> domains_;
  std::uint64_t incarnation_;
  bool native_atomics_;
  gpu_paths gpus_;
  budget pinned_;
  budget spare_;
  std::atomic<std::uint64_t> region_registrations_ = 0;
  std::atomic<std::uint64_t> internal_registrations_ = 0;

  std::unique_ptr<claim_table> claims_;

  std::shared_mutex keys_mutex_;  // Held alone while a freed key must not go to another registration.
  std::mutex caches_mutex_;       // Taken before a cache's own.
  list<pin_cache> caches_;

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, exposure> published_;
  std::vector<std::shared_ptr<revocation_subscriber>> subscribers_;
};

}  // namespace cofab::detail
