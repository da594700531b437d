#pragma once

#include <deque>

#include "loop/remote_wake.hpp"
#include "memory/gpu.hpp"
#include "protocol/portions.hpp"

namespace cofab::detail {

class region_state;

struct staging_block {
  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return pages->memory->bytes(); }

  std::shared_ptr<staging_pages> pages;
  std::shared_ptr<region_state> local{};  // Registered for our own posts, by the first holder that needs that.
};

/// A bounded set of blocks, which the sessions of a runtime or a group share. Any thread may use it.
class staging_pool : public std::enable_shared_from_this<staging_pool> {
 public:
  static constexpr std::size_t block_size = protocol::largest_portion;
  /// A session, and how it is told to look again.
  using taker = std::shared_ptr<remote_wake>;

  /// Blocks that peers reach are cleared as they come back.
  staging_pool(std::size_t most_blocks, bool for_peers) noexcept : for_peers(for_peers), limit_(most_blocks) {}

  /// It goes back with the last pointer. Null if the taker may have no more now; one that holds none then waits in line
  /// until it gets one or calls `leave`. Throws errc::out_of_resources.
  std::shared_ptr<staging_block> take(const taker& who, std::size_t held);
  void leave(const taker& who);
  /// Whether somebody waits, for whom the others are to give up the blocks that they are not using.
  [[nodiscard]] bool contended();
  [[nodiscard]] std::size_t bytes();

  const bool for_peers;

 private:
  struct entry {
    staging_block block;
    std::weak_ptr<remote_wake> holder{};
  };

  bool may_take(const taker& who, std::size_t held);
  void give_back(entry& taken);
  void call_the_first();
  [[nodiscard]] std::size_t left() const noexcept { return limit_ - all_.size() + free_.size(); }

  std::size_t limit_;
  std::mutex mutex_;
  std::deque<entry> all_;
  std::vector<entry*> free_;
  std::deque<taker> waiting_;
};

/// Half of the limit is for our own operations, and half for peers'. Ours wait for a peer's block while they hold one
/// of ours, so with one pool two runtimes could fill theirs and wait for each other.
struct staging_pools {
  explicit staging_pools(std::size_t most_bytes)
      : own(std::make_shared<staging_pool>(most_bytes / 2 / staging_pool::block_size, false)),
        lent(std::make_shared<staging_pool>(most_bytes / 2 / staging_pool::block_size, true)) {}

  std::shared_ptr<staging_pool> own;
  std::shared_ptr<staging_pool> lent;
};

}  // namespace cofab::detail
