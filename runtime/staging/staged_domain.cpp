#include "staging/staged_domain.hpp"

#include "support/random.hpp"

namespace cofab::detail {

struct staged_domain::open_key final : registration {
  ~open_key() override {
    if (on) on->close(key);
  }

  std::shared_ptr<staged_domain> on;
};

staged_domain::staged_domain(std::string provider, std::string name) {
  traits_.provider = std::move(provider);
  traits_.name = std::move(name);
  traits_.local_spans = traits_.remote_spans = rma_post::max_spans;
  traits_.target_moves_data = traits_.completion_shows_life = traits_.posting_copies = true;
}

staged_domain::entry* staged_domain::entry_of(std::uint64_t key) const noexcept {
  page* const holder = pages_[key % place_count / page_size].load();
  return holder ? &(*holder)[key % page_size] : nullptr;
}

std::uint32_t staged_domain::take_place() {
  const std::scoped_lock lock(mutex_);
  if (free_places_.empty()) {
    const std::size_t first = owned_pages_.size() * page_size;
    if (first == place_count) throw std::system_error(ENOSPC, std::generic_category());
    free_places_.reserve(first + page_size);  // So that closing never allocates.
    pages_[first / page_size] = owned_pages_.emplace_back(std::make_unique<page>()).get();
    for (std::size_t place = first + page_size; place-- > first;)
      free_places_.push_back(static_cast<std::uint32_t>(place));
  }
  const std::uint32_t place = free_places_.back();
  free_places_.pop_back();
  return place;
}

std::unique_ptr<registration> staged_domain::register_memory(std::span<const std::byte> memory, usage purpose) {
  auto made = std::make_unique<open_key>();
  if (!purpose.remote_read && !purpose.remote_write) return made;
  const auto chance = random_value<std::array<std::uint64_t, 2>>();
  made->key = ((chance[0] | place_count) & ~(place_count - 1)) | take_place();
  made->base = chance[1] >> 2U;
  made->on = shared_from_this();

  entry& slot = *entry_of(made->key);
  slot.base = made->base;
  slot.data = const_cast<std::byte*>(memory.data());
  slot.readable = purpose.remote_read ? memory.size() : 0;
  slot.writable = purpose.remote_write ? memory.size() : 0;
  slot.key = made->key;
  return made;
}

void staged_domain::close(std::uint64_t key) noexcept {
  entry_of(key)->key = 0;
  const std::scoped_lock lock(mutex_);
  free_places_.push_back(static_cast<std::uint32_t>(key % place_count));
}

std::byte* staged_domain::resolve(const remote_span& named, bool writing) const noexcept {
  const entry* const slot = entry_of(named.key);
  if (!slot || named.key == 0 || slot->key != named.key) return nullptr;
  const std::uint64_t offset = named.address - slot->base;
  const std::size_t allowed = writing ? slot->writable : slot->readable;
  std::byte* const data = slot->data;
  // Another thread may have closed the entry and used it again meanwhile.
  if (slot->key != named.key || offset >= allowed || named.size > allowed - offset) return nullptr;
  return data + offset;
}

}  // namespace cofab::detail
