#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "link/link.hpp"

namespace cofab::detail {

/// The keys of memory that peers reach through staged links. No NIC knows this memory: the loop copies to and from it,
/// and checks the key each time.
class staged_domain final : public domain, public std::enable_shared_from_this<staged_domain> {
 public:
  staged_domain(std::string provider, std::string name);

  std::unique_ptr<registration> register_memory(std::span<const std::byte> memory, usage purpose) override;

  /// The memory that a peer names, or null if it may not have it. Takes no lock. A revocation passes through every loop
  /// before the memory can go, so the result is good until the caller's turn ends.
  [[nodiscard]] std::byte* resolve(const remote_span& named, bool writing) const noexcept;

 private:
  struct open_key;

  // A key's low bits are its entry's place. The rest, and the address of the first byte, are random.
  struct entry {
    std::atomic<std::uint64_t> key;
    std::atomic<std::uint64_t> base;
    std::atomic<std::byte*> data;
    std::atomic<std::size_t> readable;
    std::atomic<std::size_t> writable;
  };
  static constexpr std::size_t page_size = 1024;
  static constexpr std::size_t place_count = std::size_t{1} << 22U;
  using page = std::array<entry, page_size>;

  [[nodiscard]] entry* entry_of(std::uint64_t key) const noexcept;
  std::uint32_t take_place();
  void close(std::uint64_t key) noexcept;

  std::array<std::atomic<page*>, place_count / page_size> pages_{};
  std::mutex mutex_;
  std::vector<std::unique_ptr<page>> owned_pages_;
  std::vector<std::uint32_t> free_places_;
};

}  // namespace cofab::detail
