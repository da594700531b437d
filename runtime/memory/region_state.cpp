#include "memory/region_state.hpp"

#include <algorithm>

#include "memory/revocation.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {

std::shared_ptr<region_state> region_state::create(std::shared_ptr<registry> domains, std::shared_ptr<loop> home,
                                                   std::span<std::byte> memory, access rights, bool writable,
                                                   std::shared_ptr<void> owner, const placement& where,
                                                   region_state* whole) {
  auto state = std::make_shared<region_state>(std::move(domains), std::move(home), memory, rights, writable,
                                              std::move(owner), where, whole);
  region_state* const raw = state.get();
  std::shared_ptr<region_state> handle(
      raw, [kept = std::move(state)](region_state* /*same*/) mutable { on_last_handle(std::exchange(kept, nullptr)); });
  raw->handles_ = handle;
  return handle;
}

void region_state::on_last_handle(const std::shared_ptr<region_state>& last) {
  if (!last->exposed()) return;
  const auto pending = std::make_shared<revocation>(last);
  const bool memory_is_going = last->cuts_off_ && last->described_;
  memory_is_going ? revocation::cut_off(pending) : revocation::start(pending);
}

std::shared_ptr<region_state> counted_apart(const std::shared_ptr<region_state>& state) {
  if (!state) return nullptr;
  // It holds the first count and not the one that it was copied from, or copies between threads would form a chain.
  struct holder {
    std::shared_ptr<region_state> first;
    std::array<std::byte, 64> padding;  // Keeps the count off its neighbours' cache line.
  };
  return {std::allocate_shared<holder>(cached_allocator<holder>(), holder{state->handles_.lock(), {}}), state.get()};
}

region_state::region_state(std::shared_ptr<registry> domains, std::shared_ptr<loop> home, std::span<std::byte> memory,
                           access rights, bool writable, std::shared_ptr<void> owner, const placement& where,
                           region_state* whole)
    : owner_(std::move(owner)),
      registry_(std::move(domains)),
      home_(std::move(home)),
      memory_(memory),
      gpu_(where.on ? std::make_unique<gpu_region>(where, memory) : nullptr),
      whole_(whole),
      rights_(rights),
      writable_(writable),
      share_(registry_->reserve(whole ? 0 : memory.size())),
      bindings_(memory.empty() ? 0 : registry_->nics()) {
  protocol::descriptor described{
      .incarnation = registry_->incarnation(),
      .region = random_value<std::uint64_t>(),
      .size = memory.size(),
      .readable = rights == access::remote_read || rights == access::remote_read_write,
      .writable = rights == access::remote_write || rights == access::remote_read_write,
      .native_atomics = registry_->native_atomics() && !gpu_,
      .misalignment = static_cast<std::uint8_t>(reinterpret_cast<std::uintptr_t>(memory.data()) % 8),
      .keys = {},
      .on_gpu = gpu_ != nullptr};
  gpu_ ? bind_gpu(described) : bind_host(described);
  if (rights == access::local) return;
  if (owner_.use_count() == 0) cut_off_when_dropped();
  descriptor_ = std::make_shared<const protocol::descriptor>(std::move(described));
  const bool atomics = rights == access::remote_read_write && !descriptor_->native_atomics;
  registry_->publish(descriptor_->region,
                     gpu_ ? exposure{.memory = memory,
                                     .loadable = descriptor_->readable,
                                     .storable = descriptor_->writable,
                                     .on_gpu = gpu_.get()}
                          : exposure{memory, descriptor_->readable, descriptor_->writable, atomics});
}

void region_state::cut_off_when_dropped() {
  cuts_off_ = true;
  for (const auto& subscriber : registry_->subscribers()) subscriber->home->gate.expect_interjections();
}

region_state::~region_state() {
  if (!whole_) return;
  const std::scoped_lock lock(whole_->mutex_);
  unlink();
}

std::shared_ptr<region_state> region_state::expose_part(std::span<std::byte> part, std::shared_ptr<void> owner) {
  std::shared_ptr<region_state> made =
      create(registry_, home_, part, rights_, writable_, std::move(owner), gpu_ ? gpu_->place : placement(), this);
  {
    const std::scoped_lock lock(mutex_);
    parts_.push_back(*made);
  }
  if (revoking_) revocation::start(std::make_shared<revocation>(made->shared_from_this()));
  return made;
}

std::vector<std::shared_ptr<region_state>> region_state::parts() {
  std::vector<std::shared_ptr<region_state>> found;
  const std::scoped_lock lock(mutex_);
  for (region_state& next : parts_) {
    if (auto alive = next.weak_from_this().lock()) found.push_back(std::move(alive));
  }
  return found;
}

remote_region region_state::describe(std::span<const std::byte> bytes) {
  if (!descriptor_) {
    raise(errc::access_denied,
          "this region has access::local, so it has no descriptor: allocate or register it with "
          "access::remote_read, remote_write or remote_read_write");
  }
  if (!described_) described_ = true;  // Threads that share a region should not write to it each time.
  return internals::remote(descriptor_, static_cast<std::size_t>(bytes.data() - memory_.data()), bytes.size());
}

void region_state::bind(protocol::descriptor& described, std::uint32_t nic, const gpu_export* exported) {
  const bool exposed = described.readable || described.writable;
  const domain_traits& traits = registry_->traits(nic);
  binding& bound = bindings_[nic];
  if (exposed && traits.keys_recycle && !claim_slot_)
    claim_slot_.emplace(*registry_->claims()).open_for(described.region);
  bound.published_is_sink = writable_ && (!exposed || described.writable || !traits.read_sink_is_writable);
  bound.published = registry_->register_region(nic, memory_,
                                               {.read_sink = bound.published_is_sink,
                                                .remote_read = described.readable,
                                                .remote_write = described.writable,
                                                .exported = exported});
  bound.published_local_key = bound.published->local_key;
  described.keys.push_back({nic, bound.published->key, bound.published->base});
  if (claim_slot_ && traits.keys_recycle) described.keys.push_back(claim_slot_->key(nic));
}

void region_state::bind_host(protocol::descriptor& described) {
  const auto bind_all = [&](bool only_for_rails) {
    for (std::uint32_t nic = 0; nic < bindings_.size(); ++nic) {
      if (registry_->traits(nic).only_for_rails == only_for_rails) bind(described, nic);
    }
  };
  bind_all(false);
  const std::size_t needed_keys = described.keys.size();
  try {
    bind_all(true);
  } catch (const error& failure) {
    log(log_level::info, "a region travels in frames: {}", failure.what());
    described.keys.resize(needed_keys);
    for (std::uint32_t nic = 0; nic < bindings_.size(); ++nic) {
      if (registry_->traits(nic).only_for_rails) bindings_[nic].published.reset();
      if (!bindings_[nic].published) bindings_[nic].published_local_key = nullptr;
    }
  }
}

// What no NIC takes is staged, so no failure here is the region's.
void region_state::bind_gpu(protocol::descriptor& described) {
  gpu& on = *gpu_->place.on;
  gpu_export exported;
  for (std::uint32_t nic = 0; nic < bindings_.size() && !gpu_->place.is_fleeting; ++nic) {
    if (!registry_->gpus().should_try(on, nic)) continue;
    std::string failure;
    try {
      if (!exported.dmabuf) exported = on.export_memory(memory_);
      bind(described, nic, &exported);
    } catch (const error& refusal) {
      failure = refusal.what();
    }
    registry_->gpus().note_attempt(on, nic, failure);
  }
}

bool region_state::is_reached_by(std::uint32_t nic, bool read_sink) const noexcept {
  if (!gpu_) return true;
  return !revoking_ && nic < bindings_.size() && bindings_[nic].published_local_key &&
         (!read_sink || bindings_[nic].published_is_sink);
}

bool region_state::is_reached_by_any() const noexcept {
  return !revoking_ && std::ranges::any_of(bindings_, [](const binding& bound) { return bound.published_local_key; });
}

void* region_state::local_key(std::uint32_t nic, bool read_sink) {
  if (bindings_.empty() || !registry_->traits(nic).registers_local_memory) return nullptr;
  binding& bound = bindings_[nic];
  if (!revoking_ && bound.published_local_key && (!read_sink || bound.published_is_sink))
    return bound.published_local_key;
  if (gpu_) raise(errc::unreachable, "the NIC does not reach this GPU memory, or no longer does");
  if (void* const ready = bound.unpublished_local_key) return ready;
  const std::scoped_lock lock(mutex_);
  if (!bound.unpublished) bound.unpublished = registry_->register_region(nic, memory_, {.read_sink = writable_});
  return bound.unpublished_local_key = bound.unpublished->local_key;
}

seat_set region_state::begin_revocation() noexcept {
  revoking_ = true;
  registry_->withdraw(descriptor_->region);
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t nic = 0; nic < bindings_.size(); ++nic) {
    // Elsewhere our own posts in flight still need the registration.
    if (!registry_->traits(nic).registers_local_memory) bindings_[nic].published.reset();
  }
  return claim_slot_ ? claim_slot_->close() : seat_set();
}

// The memory is registered again with no rights, which takes the key that has just been freed if the NIC would have
// given that to the next region. It holds the key until every peer has been told.
bool region_state::close_keys_now() noexcept {
  static std::array<std::byte, 1> in_place_of_gpu_memory;
  const std::span<const std::byte> holder = gpu_ ? in_place_of_gpu_memory : memory_;
  bool keys_are_held = true;
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t nic = 0; nic < bindings_.size(); ++nic) {
    binding& bound = bindings_[nic];
    bound.unpublished.reset();
    if (bound.published && !registry_->disarm(nic, bound.published, holder)) keys_are_held = false;
  }
  return keys_are_held;
}

void region_state::finish_revocation() noexcept {
  const std::scoped_lock lock(mutex_);
  for (binding& bound : bindings_) bound.published.reset();
  claim_slot_.reset();
  revoked_ = true;
}

}  // namespace cofab::detail
