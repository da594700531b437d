#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace efa_stand_in {

/// A process's registrations. The key that was freed last is given out next, which is the worst that a device may do.
class memory_keys {
 public:
  /// Throws std::system_error.
  ibv_mr& add(ibv_pd& domain, void* memory, std::size_t size, unsigned rights);
  void remove(const ibv_mr& region);

  /// Null unless the key is of that domain, covers the range and has the rights.
  [[nodiscard]] std::byte* find(const ibv_pd* domain, const ibv_sge& range, unsigned rights) const noexcept;
  [[nodiscard]] bool allows(const ibv_pd* domain, std::span<const ibv_sge> ranges, unsigned rights) const noexcept;
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

 private:
  struct registration {
    ibv_mr region;
    unsigned rights;
  };

  std::vector<std::unique_ptr<registration>> by_key_{1};  // No key is 0.
  std::vector<std::uint32_t> free_keys_;
  std::size_t bytes_ = 0;
};

std::size_t size_of(std::span<const ibv_sge> ranges) noexcept;
void gather(std::span<const ibv_sge> from, std::byte* to) noexcept;
void scatter(std::span<const std::byte> from, std::span<const ibv_sge> to) noexcept;

}  // namespace efa_stand_in
