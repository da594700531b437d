#pragma once

#include <bitset>

#include "memory/mapping.hpp"
#include "memory/registry.hpp"
#include "protocol/descriptor.hpp"

namespace cofab::detail {

using seat_set = std::bitset<protocol::claim_seats>;

/// The slots through which peers claim regions, on NICs that recycle keys. Any thread may use it.
///
/// A slot has a byte for each seat, and each session has a seat, which it may share with others.
/// A peer writes to its seat and then reads the slot's word; the owner clears the word and then reads the seats. So
/// either the peer finds the region gone, or the owner knows to tell it, and neither needs the other's loop. The
/// table's own registrations are never closed, so their keys mean one thing for ever.
class claim_table {
  struct page {
    mapping memory;
    budget::ticket share;
    std::vector<std::unique_ptr<registration>> by_nic;
  };
  struct place {
    page* in;
    std::size_t offset;
  };

 public:
  class slot {
   public:
    /// All zeros. Throws cofab::error.
    explicit slot(claim_table& table);
    slot(const slot&) = delete;
    slot& operator=(const slot&) = delete;
    ~slot();

    [[nodiscard]] std::byte* data() const noexcept { return place_.in->memory.bytes().data() + place_.offset; }
    /// For a NIC that recycles keys.
    [[nodiscard]] void* local_key(std::uint32_t nic) const noexcept { return place_.in->by_nic[nic]->local_key; }
    [[nodiscard]] protocol::nic_key key(std::uint32_t nic) const noexcept;

    void open_for(std::uint64_t region) const noexcept;
    /// Returns the seats of all who may have claimed it.
    [[nodiscard]] seat_set close() const noexcept;

   private:
    claim_table& table_;
    place place_;
  };

  explicit claim_table(registry& memory) noexcept : registry_(memory) {}

 private:
  place take();

  registry& registry_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<page>> pages_;
  std::size_t slots_ = 0;
  std::vector<place> free_;
};

}  // namespace cofab::detail
