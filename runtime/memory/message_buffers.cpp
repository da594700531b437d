#include "memory/message_buffers.hpp"

#include <algorithm>
#include <bit>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

constexpr std::size_t most_kept = 64;

// On whole seconds, so that all the sessions of a loop wake it together.
time_point next_sweep(const loop& on) noexcept {
  return std::chrono::floor<std::chrono::seconds>(now(on)) + std::chrono::seconds(1);
}

// Eight sizes for each doubling: similar messages share a size, and little is wasted.
std::size_t rounded(std::size_t size) noexcept {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(size) / 8, 4096);
  return std::max((size + step - 1) / step * step, size);
}

}  // namespace

message_buffers::message_buffers(loop& on, std::shared_ptr<registry> memory, std::uint32_t nic)
    : timer(on), registry_(std::move(memory)), nic_(nic) {
  registry_->add(*this);
}

message_buffers::~message_buffers() { registry_->remove(*this); }

message_buffers::entry_list::iterator message_buffers::find(const std::byte* data) noexcept {
  return std::ranges::find_if(entries_, [data](const auto& known) { return known->bytes.data() == data; });
}

message_buffers::buffer message_buffers::take(std::size_t size, purpose use) {
  if (!pending()) expire_at(next_sweep(owner()));
  buffer taken;
  if (!reuse(taken, rounded(size), use)) {
    taken.memory_ = mapping(rounded(size));
    enrol(taken, use);
  }
  taken.home_ = weak_from_this();
  return taken;
}

// The newest is the likeliest to be in the processor's cache.
bool message_buffers::reuse(buffer& into, std::size_t size, purpose use) {
  const std::scoped_lock lock(mutex_);
  taken_ = true;
  const auto fits = [&](const auto& known) { return known->use == use && known->spare.bytes().size() == size; };
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(), fits);
  if (found == entries_.rend()) return false;
  entry& kept = **found;
  kept.in_use = true;
  kept.spare_share = {};
  into.memory_ = std::move(kept.spare);
  into.registered_ = kept.pin.registered ? &kept.pin : nullptr;
  return true;
}

// Not under the lock, since the registry may ask us to make room.
void message_buffers::enrol(buffer& fresh, purpose use) {
  auto made = std::make_unique<entry>(entry{fresh.memory_.bytes(), use});
  try {
    made->pin = {
        registry_->reserve(made->bytes.size()), nullptr, nic_, made->bytes, {.remote_write = use == purpose::exposed}};
    if (use != purpose::plain)
      made->pin.registered = registry_->register_internal(nic_, made->bytes, made->pin.purpose);
  } catch (const error& failure) {
    return log(log_level::debug, "a message's buffer is not registered, so it goes through frames: {}", failure.what());
  }
  const std::scoped_lock lock(mutex_);
  if (entries_.size() >= most_kept) {
    const auto oldest = std::ranges::find_if(entries_, [](const auto& known) { return !known->in_use; });
    if (oldest != entries_.end()) entries_.erase(oldest);
  }
  pinned& pin = entries_.emplace_back(std::move(made))->pin;
  if (pin.registered) fresh.registered_ = &pin;
}

void message_buffers::buffer::finish() noexcept {
  registered_ = nullptr;
  const auto home = home_.lock();
  if (!home) return;
  const std::scoped_lock lock(home->mutex_);
  if (const auto found = home->find(data()); found != home->entries_.end()) (*found)->in_use = false;
}

void message_buffers::give_back(mapping memory) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto found = find(memory.bytes().data());
  if (found == entries_.end()) return;
  entry& kept = **found;
  kept.in_use = false;
  kept.is_recent = true;
  kept.spare = std::move(memory);
  kept.spare_share = registry_->spare_bytes().take(kept.bytes.size());
  std::rotate(found, std::next(found), entries_.end());
  if (!kept.spare_share) entries_.pop_back();
}

void message_buffers::release_idle() noexcept {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [](const auto& known) { return !known->in_use; });
}

// Each spare buffer has its own age, or a trickle of messages would keep all that a burst had left. One that the
// program holds costs no more memory, so it stays registered while any messages come.
void message_buffers::on_expiry() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [this](const auto& known) {
    return !known->in_use && !(known->spare.bytes().empty() ? taken_ : known->is_recent);
  });
  for (const auto& known : entries_) known->is_recent = false;
  taken_ = false;
  if (!entries_.empty()) expire_at(next_sweep(owner()));
}

void message_buffers::close() noexcept {
  stop();
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

std::size_t message_buffers::pinned_bytes() const noexcept {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const auto& known : entries_) total += known->pin.share.amount();
  return total;
}

}  // namespace cofab::detail
