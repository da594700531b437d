#pragma once

#include <vector>

#include <cofab/region.hpp>

namespace cofab::detail {

/// A list of regions as one run of bytes. Its parts do not count as handles of those regions, so the program's last
/// handle still ends a region at once. They wait for no GPU stream.
class byte_run {
 public:
  byte_run() = default;
  /// None may be null.
  explicit byte_run(const std::vector<region>& regions);

  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool on_gpu() const noexcept { return on_gpu_; }

  /// The bytes from `offset` that lie together in memory, up to `most`. It is not empty.
  [[nodiscard]] region part_at(std::size_t offset, std::size_t most) const;

  /// These two are for host memory.
  void load(std::size_t offset, std::span<std::byte> into) const;
  void store(std::size_t offset, std::span<const std::byte> from) const;

 private:
  struct stretch {
    std::size_t offset;
    region memory;
  };

  std::vector<stretch> stretches_;
  std::size_t size_ = 0;
  bool on_gpu_ = false;
};

}  // namespace cofab::detail
