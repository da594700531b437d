// One run of the simulation: its clock, its one source of chance, its faults, and what memory is off limits.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <span>

#include <cofab/detail/timer.hpp>
#include <cofab/error.hpp>

#include "memory/domain.hpp"

namespace simulation {

using namespace std::chrono_literals;
using cofab::detail::duration;
using cofab::detail::time_point;

constexpr std::size_t node_count = 3;
constexpr std::size_t most_paths = 3;
constexpr std::chrono::milliseconds peer_timeout = 400ms;
constexpr std::chrono::milliseconds cancel_grace = 2ms;

/// Prints the seed and how to replay it, and ends the program.
[[noreturn]] void fail(std::string_view check, std::string_view detail = {});

inline void require(bool holds, std::string_view check) {
  if (!holds) fail(check);
}

/// Ranges of memory that are kept, and never reused, until the run ends.
class range_set {
 public:
  void add(std::span<const std::byte> range);
  [[nodiscard]] bool overlaps(std::span<const std::byte> range) const;

 private:
  std::map<const std::byte*, const std::byte*> ends_;  // By start; they never overlap each other.
};

struct endpoint;

enum class provider : std::uint8_t { tcp, roce, iwarp, connectionless };
/// What a path with a wrong MTU still carries.
constexpr std::size_t largest_on_narrow_path = 1200;

class world {
 public:
  /// By the nodes that traffic goes from and to.
  using by_pair = std::array<std::array<time_point, node_count>, node_count>;

  world(std::uint64_t seed, bool tracing);
  /// In place of what the seed chose.
  void behave_like(provider which, std::size_t path_count);

  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }
  bool one_in(std::uint64_t odds) { return odds != 0 && below(odds) == 0; }
  /// Spread evenly over the orders of magnitude up to `most`.
  std::uint64_t up_to(std::uint64_t most) {
    return below((most >> below(static_cast<std::uint64_t>(std::bit_width(most)) + 1)) + 1);
  }
  duration up_to(duration most) { return duration(up_to(static_cast<std::uint64_t>(most.count()))); }
  /// Whether the next region is to be the GPU's.
  bool on_gpu() { return has_gpus && one_in(2); }
  /// How long one step of the fabric takes.
  duration latency() {
    return fixed_crossing ? 1us : 1us + up_to(faulty && one_in(50) ? duration(20ms) : duration(100us));
  }

  void at(time_point when, std::function<void()> event);
  void after(duration delay, std::function<void()> event) { at(now + delay, std::move(event)); }
  [[nodiscard]] std::optional<time_point> next_event() const;
  void run_next_event();

  /// Adds to the fingerprint by which a replay is known to be exact.
  void note(std::string_view what, std::uint64_t number, std::error_code result = {});
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }

  /// Called for every byte that the fabric reads or writes.
  void touch(std::span<const std::byte> range, bool remotely) const;
  /// Records and staged links copy without calling `touch`, so a run checks at its end that these ranges have not
  /// changed.
  void freeze(std::span<const std::byte> range);
  void check_frozen() const;

  time_point now{1h};
  cofab::detail::domain_traits traits;  // Which provider this run behaves like.
  bool connectionless = false;
  bool faulty = false;
  bool flawless = false;  // Nothing fails or is given up in this run, so every operation must succeed.
  std::uint64_t eagain_odds = 0;
  std::uint64_t registration_failure_odds = 0;
  bool survivable = false;           // Things are given up and paths fail, but every session must go on.
  bool fault_in_handshakes = false;  // A path fails while the first sessions open, which chance seldom brings about.
  std::size_t paths = 1;             // Between any two nodes.
  /// By path. A cut holds everything up, and a narrow path what is large. What is held up arrives afterwards.
  std::array<by_pair, most_paths> cut_until{};
  std::array<by_pair, most_paths> narrow_until{};
  std::optional<duration> fixed_crossing;  // For a script: crossing the network takes this, and all else no time.
  bool has_gpus = false;
  bool has_posted = false;  // The GPU has, to some node's io_context.
  time_point kernels_end;
  time_point copies_end;
  std::vector<std::weak_ptr<endpoint>> endpoints;

  range_set completed;  // Its operation has completed.
  range_set revoked;
  range_set settled;   // A write to it is known to be over.
  range_set released;  // Its owner has been let go.

  std::uint16_t connections = 0;
  std::size_t open_links = 0;
  std::size_t open_registrations = 0;

 private:
  struct scheduled {
    std::pair<time_point, std::uint64_t> order;
    std::function<void()> event;
  };

  std::mt19937_64 random_;
  std::vector<scheduled> events_;  // A heap.
  std::uint64_t events_made_ = 0;
  std::vector<std::pair<std::span<const std::byte>, std::size_t>> frozen_;
  std::uint64_t fingerprint_ = 0;
  bool tracing_;
};

/// The run in progress, which also feeds libsodium's random numbers.
world& current();

}  // namespace simulation
