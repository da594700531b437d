#include "memory/claim_table.hpp"

#include <algorithm>

namespace cofab::detail {

claim_table::place claim_table::take() {
  const std::scoped_lock lock(mutex_);
  if (free_.empty()) {
    const std::size_t count = std::clamp<std::size_t>(slots_, 16, 4096);
    const std::size_t size = count * protocol::claim_slot_size;
    auto made = std::make_unique<page>(page{mapping(size), registry_.reserve(size), {}});
    made->by_nic.resize(registry_.nics());
    for (std::uint32_t nic = 0; nic < registry_.nics(); ++nic) {
      if (!registry_.traits(nic).keys_recycle) continue;
      made->by_nic[nic] = registry_.register_internal(nic, made->memory.bytes(),
                                                      {.read_sink = true, .remote_read = true, .remote_write = true});
    }
    free_.reserve(slots_ + count);  // So that giving one back never allocates.
    page* const added = pages_.emplace_back(std::move(made)).get();
    slots_ += count;
    for (std::size_t offset = 0; offset < size; offset += protocol::claim_slot_size) free_.push_back({added, offset});
  }
  const place taken = free_.back();
  free_.pop_back();
  return taken;
}

claim_table::slot::slot(claim_table& table) : table_(table), place_(table.take()) {
  std::fill_n(data(), protocol::claim_slot_size, std::byte{});
}

claim_table::slot::~slot() {
  (void)close();
  const std::scoped_lock lock(table_.mutex_);
  table_.free_.push_back(place_);
}

protocol::nic_key claim_table::slot::key(std::uint32_t nic) const noexcept {
  const registration& known = *place_.in->by_nic[nic];
  return {nic | protocol::claim_bit, known.key, known.base + place_.offset};
}

void claim_table::slot::open_for(std::uint64_t region) const noexcept {
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(data())).store(protocol::claim_word(region));
}

seat_set claim_table::slot::close() const noexcept {
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(data())).store(0);
  seat_set found;
  for (std::size_t seat = 0; seat < found.size(); ++seat)
    found[seat] = std::atomic_ref(data()[sizeof(std::uint64_t) + seat]).load() != std::byte{};
  return found;
}

}  // namespace cofab::detail
