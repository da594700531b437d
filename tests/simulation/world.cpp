#include "simulation/world.hpp"

#include <sodium.h>

#include <cstdlib>

namespace simulation {
namespace {

world* running = nullptr;
std::uint64_t running_seed = 0;

void seeded_bytes(void* const into, const std::size_t size) {
  for (std::byte& next : std::span(static_cast<std::byte*>(into), size))
    next = static_cast<std::byte>(running->below(256));
}

randombytes_implementation seeded_source{[] { return "simulation"; },
                                         [] { return static_cast<std::uint32_t>(running->below(1ULL << 32U)); },
                                         nullptr,
                                         nullptr,
                                         seeded_bytes,
                                         nullptr};

// Any change to one word changes it. Runs spend much of their time here, so it is as simple as that allows.
std::size_t hash_of(std::span<const std::byte> range) {
  using four_words [[gnu::vector_size(32)]] = std::uint64_t;
  four_words sums{};
  four_words next{};
  for (; range.size() >= sizeof next; range = range.subspan(sizeof next)) {
    std::memcpy(&next, range.data(), sizeof next);
    sums += sums + sums + next;
  }
  std::size_t all = sums[0] + std::rotl(sums[1], 16) + std::rotl(sums[2], 32) + std::rotl(sums[3], 48);
  for (const std::byte each : range) all = (all * 3) + std::to_integer<std::size_t>(each);
  return all;
}

cofab::detail::domain_traits provider_like(std::uint64_t which) {
  cofab::detail::domain_traits traits;
  traits.provider = "simulated";
  traits.name = std::array{"tcp", "roce", "iwarp", "connectionless"}[which];
  traits.target_moves_data = traits.posting_copies = which == 0 || which == 3;
  if (which == 3) return traits;
  traits.inject_size = std::array<std::size_t, 3>{128, 256, 2}[which];
  traits.local_spans = 4;
  if (which == 0) {
    traits.remote_spans = 4;
    traits.revocation_needs_fence = traits.replies_go_first = true;
    return traits;
  }
  traits.registers_local_memory = traits.registration_pins = traits.keys_recycle = true;
  traits.max_transfer = 50'000;
  traits.native_atomics = traits.atomics_exclude_all = which == 1;
  traits.write_needs_flush = which == 1;
  if (which == 1) traits.gpu_obstacle.clear();
  traits.write_needs_fence = traits.read_sink_is_writable = which == 2;

  return traits;
}

}  // namespace

world& current() { return *running; }

void fail(std::string_view check, std::string_view detail) {
  fmt::print("seed {0} ({1}) failed: {2} {3}\nreplay it with: simulate --first {0} --seeds 1 --trace\n", running_seed,
             running->traits.name, check, detail);
  (void)std::fflush(stdout);
  std::_Exit(1);
}

void range_set::add(std::span<const std::byte> range) {
  if (!range.empty()) ends_.emplace(range.data(), range.data() + range.size());
}

bool range_set::overlaps(std::span<const std::byte> range) const {
  auto before_end = ends_.lower_bound(range.data() + range.size());
  return !range.empty() && before_end != ends_.begin() && std::less()(range.data(), (--before_end)->second);
}

world::world(std::uint64_t seed, bool tracing) : random_(seed), tracing_(tracing) {
  running = this;
  running_seed = seed;
  randombytes_set_implementation(&seeded_source);
  const auto which = static_cast<provider>(below(4));
  behave_like(which, which == provider::connectionless ? 1 : 1 + below(most_paths));
}

void world::behave_like(provider which, std::size_t path_count) {
  traits = provider_like(static_cast<std::uint64_t>(which));
  connectionless = which == provider::connectionless;
  paths = path_count;
}

std::optional<time_point> world::next_event() const {
  return events_.empty() ? std::nullopt : std::optional(events_.front().order.first);
}

void world::at(time_point when, std::function<void()> event) {
  events_.push_back({{std::max(when, now), events_made_++}, std::move(event)});
  std::ranges::push_heap(events_, std::greater(), &scheduled::order);
}

void world::run_next_event() {
  std::ranges::pop_heap(events_, std::greater(), &scheduled::order);
  const std::function<void()> event = std::move(events_.back().event);
  events_.pop_back();
  event();
}

void world::note(std::string_view what, std::uint64_t number, std::error_code result) {
  const auto time = static_cast<std::uint64_t>((now - time_point(1h)).count());
  for (const std::uint64_t part :
       {time, number, static_cast<std::uint64_t>(result.value()), std::uint64_t{what.size()}}) {
    fingerprint_ = (fingerprint_ * 1'000'003) + part;
  }
  if (tracing_) fmt::print("{:>12} ns  {} {} {}\n", time, what, number, result ? result.message() : "");
}

void world::freeze(std::span<const std::byte> range) { frozen_.emplace_back(range, hash_of(range)); }

void world::check_frozen() const {
  for (const auto& [range, hash] : frozen_)
    require(hash_of(range) == hash, "memory was written after its completion, revocation or release");
}

void world::touch(std::span<const std::byte> range, bool remotely) const {
  require(!released.overlaps(range), "memory was touched after its owner was released");
  if (remotely) require(!revoked.overlaps(range), "memory was touched after its revocation");
  require(!settled.overlaps(range), "bytes of a write arrived late");
  require(!completed.overlaps(range), "memory was touched after its operation completed");
}

}  // namespace simulation
