#include "fabric/shm_bridge.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <bit>
#include <thread>

#include "link/interfaces.hpp"
#include "support/log.hpp"
#include "support/random.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail::fabric {
namespace {

/// What a side tells its peer after each visit to the peer's endpoint, in one store.
struct knocking {
  std::uint32_t knocks;
  std::uint32_t answered;
};

// A gate is held for about as long as a few cache misses take.
constexpr int most_tries = 2000;

bool try_to_hold(std::atomic<bool>& gate) noexcept {
  for (int tries = 0; gate.exchange(true);) {
    while (gate.load(std::memory_order_relaxed)) {
      if (++tries == most_tries) return false;
    }
  }
  return true;
}

// Process ids alone repeat across containers.
std::uint64_t this_process() noexcept {
  static const auto chance = random_value<std::uint64_t>();
  return chance + static_cast<std::uint64_t>(::getpid());
}

// Otherwise a full /dev/shm shows as SIGBUS. A kernel before 5.14 cannot do this, and says EINVAL.
void back_with_memory(void* first, std::size_t size) {
  if (::madvise(first, size, MADV_POPULATE_WRITE) == 0 || errno == EINVAL) return;
  raise(errc::out_of_resources, "/dev/shm is full: enlarge it (under Docker, with --shm-size)");
}

}  // namespace

struct shm_bridge::layout {
  static constexpr std::size_t apart = 128;  // Cache lines are fetched in pairs.

  struct side {
    alignas(apart) std::atomic<bool> gate;
    alignas(apart) std::atomic<knocking> news;
    alignas(apart) std::atomic<std::uint32_t> left;
    std::atomic<std::uint64_t> process;
    alignas(apart) std::atomic<std::uint32_t> reposted;
    std::atomic<std::uint32_t> given_back;
  };

  std::array<side, 2> sides;
  alignas(4096) std::array<std::array<std::array<std::byte, slot_size>, slot_count>, 2> slots;
};

void shm_bridge::unmapper::operator()(layout* shared) const noexcept { ::munmap(shared, sizeof(layout)); }

shm_bridge::shm_bridge(std::string name, bool create)
    : name_(std::move(name)), side_(create ? 0 : 1), process_(this_process()) {
  const unique_fd file(::shm_open(name_.c_str(), create ? O_RDWR | O_CREAT | O_EXCL : O_RDWR, S_IRUSR | S_IWUSR));
  if (!file && !create && (errno == ENOENT || errno == EACCES)) {
    raise(errc::unreachable, "shm reaches only processes of the same user that share /dev/shm with this one");
  }
  if (!file) raise_errno("shared memory could not be opened");
  try {
    struct stat about{};
    if (create && ::ftruncate(file.get(), sizeof(layout)) != 0) raise_errno("shared memory could not be sized");
    if (::fstat(file.get(), &about) != 0 || about.st_size != sizeof(layout)) {
      raise(errc::incompatible_peer, "the peer's shared memory has another layout");
    }
    void* const mapped = ::mmap(nullptr, sizeof(layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (mapped == MAP_FAILED) raise_errno("shared memory could not be mapped");
    shared_.reset(static_cast<layout*>(mapped));
    back_with_memory(mapped, sizeof shared_->sides);
  } catch (const error&) {
    ::shm_unlink(name_.c_str());
    throw;
  }
  shared_->sides[side_].process = process_;
  if (!create) ::shm_unlink(name_.c_str());
}

shm_bridge::~shm_bridge() = default;

void shm_bridge::leave() noexcept {
  ::shm_unlink(name_.c_str());
  shared_->sides[side_].left = 1;
  if (shared_->sides[1 - side_].process != process_) return;
  for (const layout::side& next : shared_->sides) {
    while (next.gate) std::this_thread::yield();
  }
}

bool shm_bridge::knocked() const noexcept {
  return shared_->sides[1 - side_].news.load(std::memory_order_relaxed).knocks != answered_;
}

shm_bridge::passage shm_bridge::enter_ours() noexcept {
  return {try_to_hold(shared_->sides[side_].gate) ? this : nullptr, &shm_bridge::leave_ours};
}

void shm_bridge::leave_ours() noexcept {
  answered_ = shared_->sides[1 - side_].news.load(std::memory_order_acquire).knocks;
  shared_->sides[side_].gate.store(false, std::memory_order_release);
}

// A peer that has answered every knock stays away from its endpoint until the next, so a reply needs no gate. That
// saves moving the gate's cache line there and back. A peer in this process relies on the gate when it leaves.
shm_bridge::passage shm_bridge::enter_theirs() noexcept {
  layout::side& theirs = shared_->sides[1 - side_];
  const bool stays_away = theirs.news.load(std::memory_order_acquire).answered == knocks_;
  if (stays_away && theirs.process != process_) return {this, &shm_bridge::knock};
  return {try_to_hold(theirs.gate) ? this : nullptr, &shm_bridge::leave_theirs};
}

void shm_bridge::knock() noexcept {
  shared_->sides[side_].news.store({++knocks_, answered_}, std::memory_order_release);
}

void shm_bridge::leave_theirs() noexcept {
  knock();
  shared_->sides[1 - side_].gate.store(false, std::memory_order_release);
}

bool shm_bridge::peer_left() const noexcept { return shared_->sides[1 - side_].left != 0; }

void shm_bridge::publish_reposted(std::uint32_t count) noexcept {
  shared_->sides[side_].reposted.store(count, std::memory_order_release);
}

std::uint32_t shm_bridge::peer_reposted() const noexcept {
  return shared_->sides[1 - side_].reposted.load(std::memory_order_acquire);
}

bool shm_bridge::has_free_slot() noexcept {
  peer_gave_back_ = shared_->sides[1 - side_].given_back.load(std::memory_order_acquire);
  return static_cast<unsigned>(std::countr_one(taken_ ^ peer_gave_back_)) < slot_count;
}

unsigned shm_bridge::take_slot() {
  const auto index = static_cast<unsigned>(std::countr_one(taken_ ^ peer_gave_back_));
  const std::uint32_t bit = 1U << index;
  if ((backed_ & bit) == 0) back_with_memory(our_slot(index).data(), slot_size);
  backed_ |= bit;
  taken_ ^= bit;
  return index;
}

void shm_bridge::give_back_their_slot(unsigned index) noexcept {
  given_back_ ^= 1U << index;
  shared_->sides[side_].given_back.store(given_back_, std::memory_order_release);
}

std::span<std::byte> shm_bridge::slot(unsigned side, unsigned index) const noexcept {
  return shared_->slots[side][index];
}

}  // namespace cofab::detail::fabric
