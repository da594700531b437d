#pragma once

#include <cofab/detail/region_view.hpp>
#include <cofab/remote_region.hpp>

#include "memory/claim_table.hpp"
#include "memory/gpu_region.hpp"

namespace cofab {
class region;
}

namespace cofab::detail {

class loop;

/// The CPU itself copies the bytes of a NIC's small writes and reads, so no post has less of GPU memory than this.
constexpr std::size_t smallest_direct_piece = 4096;

/// What all the handles and slices of one region share. Any thread may use it.
class region_state : public std::enable_shared_from_this<region_state>, public list_node {
 public:
  /// Dropping the last pointer revokes the region before `owner` is released, and without an owner cuts peers off at
  /// once. A part of another region has its `whole`, which the owner keeps alive. Throws cofab::error.
  static std::shared_ptr<region_state> create(std::shared_ptr<registry> domains, std::shared_ptr<loop> home,
                                              std::span<std::byte> memory, access rights, bool writable,
                                              std::shared_ptr<void> owner, const placement& where = {},
                                              region_state* whole = nullptr);

  region_state(std::shared_ptr<registry> domains, std::shared_ptr<loop> home, std::span<std::byte> memory,
               access rights, bool writable, std::shared_ptr<void> owner, const placement& where, region_state* whole);
  region_state(const region_state&) = delete;
  region_state& operator=(const region_state&) = delete;
  ~region_state();

  /// Has the last pointer cut peers off at once even with an owner, for memory that the program may go on using. Call
  /// it before the region is shared.
  void cut_off_when_dropped();

  /// Some of the memory as a region with the same rights and a key of its own. Revoking this region revokes that too.
  std::shared_ptr<region_state> expose_part(std::span<std::byte> part, std::shared_ptr<void> owner);
  [[nodiscard]] std::vector<std::shared_ptr<region_state>> parts();

  /// The descriptor of these of its bytes. Throws errc::access_denied for a local region.
  [[nodiscard]] remote_region describe(std::span<const std::byte> bytes);

  [[nodiscard]] std::span<std::byte> memory() const noexcept { return memory_; }
  [[nodiscard]] registry& memory_registry() const noexcept { return *registry_; }
  [[nodiscard]] loop& home() const noexcept { return *home_; }
  /// Both null for host memory.
  [[nodiscard]] gpu* on_gpu() const noexcept { return gpu_ ? gpu_->place.on : nullptr; }
  [[nodiscard]] gpu_region* gpu_part() const noexcept { return gpu_.get(); }
  /// Whether our own posts on that NIC may name the memory, as they always may the host's.
  [[nodiscard]] bool is_reached_by(std::uint32_t nic, bool read_sink) const noexcept;
  [[nodiscard]] bool is_reached_by_any() const noexcept;
  /// Whether this process may write the memory.
  [[nodiscard]] bool writable() const noexcept { return writable_; }
  /// Null for a local region.
  [[nodiscard]] const std::shared_ptr<const protocol::descriptor>& descriptor() const noexcept { return descriptor_; }
  [[nodiscard]] bool revoking() const noexcept { return revoking_; }
  /// Whether a peer might still touch the memory.
  [[nodiscard]] bool exposed() const noexcept { return descriptor_ && !revoked_; }

  /// What a post needs to use the memory locally. Where the published registration will not do, this makes a second,
  /// unpublished one, and so may throw cofab::error.
  void* local_key(std::uint32_t nic, bool read_sink);

  /// Stops whatever can be stopped before the sessions have settled, and then the rest. The first returns the seats of
  /// those who may have claimed the region.
  seat_set begin_revocation() noexcept;
  void finish_revocation() noexcept;

  /// Between those two, for memory that is going now: closes the keys that the first has left. Returns false if a NIC
  /// could give one of them to another region while peers still think that it is this one's.
  bool close_keys_now() noexcept;

 private:
  friend std::shared_ptr<region_state> counted_apart(const std::shared_ptr<region_state>& state);

  struct binding {
    std::unique_ptr<registration> published;
    std::unique_ptr<registration> unpublished;
    void* published_local_key = nullptr;
    bool published_is_sink = false;
    std::atomic<void*> unpublished_local_key = nullptr;
  };

  void bind(protocol::descriptor& described, std::uint32_t nic, const gpu_export* exported = nullptr);
  void bind_host(protocol::descriptor& described);
  void bind_gpu(protocol::descriptor& described);
  static void on_last_handle(const std::shared_ptr<region_state>& last);

  std::shared_ptr<void> owner_;  // First, so that it is released last.
  std::weak_ptr<region_state> handles_;
  std::shared_ptr<registry> registry_;
  std::shared_ptr<loop> home_;
  std::span<std::byte> memory_;
  std::unique_ptr<gpu_region> gpu_;
  region_state* whole_;
  list<region_state> parts_;
  access rights_;
  bool writable_;
  budget::ticket share_;
  std::vector<binding> bindings_;
  std::optional<claim_table::slot> claim_slot_;
  std::shared_ptr<const protocol::descriptor> descriptor_;
  bool cuts_off_ = false;
  std::atomic<bool> described_ = false;  // Otherwise no peer knows of it.
  std::atomic<bool> revoking_ = false;
  std::atomic<bool> revoked_ = false;
  std::mutex mutex_;  // Guards the registrations themselves, and `parts_`.
};

/// The descriptor with which a region is lent to a call. For a pool's block that is the pool's own, since the end of
/// the call stops the server without a revocation. Throws as `region::remote` does.
remote_region lendable(const region& lent);

}  // namespace cofab::detail
