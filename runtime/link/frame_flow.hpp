#pragma once

#include <list>
#include <vector>

#include <cofab/detail/block_cache.hpp>

#include "link/frame_pool.hpp"
#include "loop/loop.hpp"
#include "protocol/credits.hpp"

namespace cofab::detail {

/// The protocol of frames on a link that crosses a network: their headers and credits, and heartbeats. The link
/// supplies the buffers, each of which costs a credit.
///
/// Most frames are built in the buffer that they leave from. One that cannot be waits in a backlog, is cut to fit the
/// buffers, and is joined again by the peer.
///
/// A credit comes back only after its buffer's records have been handled. So it is also an acknowledgement, and a frame
/// that may have to be sent again on another link needs to be kept only until then.
class frame_flow {
  struct block_releaser {
    void operator()(std::byte* block) const noexcept { release_block(block, size); }
    std::size_t size;
  };
  using block = std::unique_ptr<std::byte, block_releaser>;

  struct stored_frame {
    std::span<const std::byte> records;
    block own;                 // The records are in this, or else
    frame_pool::frame sent{};  // in the buffer that they were sent from.
    bool kept = true;          // Otherwise it is dropped once it has left.
    std::size_t cut = 0;       // This many bytes have left.
    std::uint64_t last_credit = 0;
  };

 public:
  using frame_list = std::list<stored_frame, cached_allocator<stored_frame>>;

  /// `progress` is the link's work that sends what is due.
  frame_flow(loop& owner, deferred_work& progress, std::uint32_t receives) noexcept
      : credits(receives), owner_(owner), progress_(progress) {}

  void learn_peer(std::uint32_t receives, std::size_t frame_size) noexcept;
  [[nodiscard]] std::size_t peer_frame_size() const noexcept { return peer_frame_size_; }
  void tick() noexcept;
  /// Lets go of the link's buffers.
  void close() noexcept { unconfirmed_.clear(); }

  // Frames that are built in a buffer, behind the room for a header.

  /// Whether a frame of records could leave now, without passing another.
  [[nodiscard]] bool next_in_line() const noexcept { return backlog_.empty() && credits.may_send_records(); }
  /// Whether a frame should leave even if it has no records. There must be a credit for an empty one as well.
  [[nodiscard]] bool owes_frame() const noexcept { return heartbeat_due_ || probe_due_ || credits.return_due(); }
  /// Spends a credit, and writes the header for that many bytes of records.
  void seal(std::byte* buffer, std::size_t size, bool continues = false) noexcept;

  // Frames that wait.

  [[nodiscard]] bool backlog_is_full() const noexcept { return backlog_.size() >= most_in_backlog; }
  std::span<std::byte> begin_in_backlog();
  [[nodiscard]] bool is_open_in_backlog() const noexcept { return open_ != nullptr; }
  void end_in_backlog(std::size_t size);
  [[nodiscard]] bool has_part() const noexcept { return !backlog_.empty() && credits.may_send_records(); }
  /// Seals the next part in the buffer, and returns the size of both.
  std::size_t cut_part(std::span<std::byte> buffer) noexcept;

  /// The records of the frame that this buffer completes, if any. They last until the next call. Throws a violation.
  std::span<const std::byte> receive(const protocol::frame_header& header, std::span<const std::byte> part);

  // For a session that may move to another link.

  void keep_frames() noexcept { keeping_ = true; }
  [[nodiscard]] bool keeps_frames() const noexcept { return keeping_; }
  /// Keeps the frame that was sealed last by holding its buffer. Without one it makes a copy.
  void keep(std::span<const std::byte> records, frame_pool::frame buffer);
  /// The kept frames that may not have arrived, oldest first. They no longer depend on the link.
  frame_list take_unconfirmed();
  /// Keeps frames from now on, and sends a frame of `opening` and then these.
  void resume(std::span<const std::byte> opening, frame_list frames);
  /// Has the peer confirm all that was sent so far, unless it has been asked already.
  void probe() noexcept;
  [[nodiscard]] bool awaits_answer() const noexcept { return is_probing() || !unconfirmed_.empty(); }
  /// Of the buffers that only this still holds.
  [[nodiscard]] std::size_t bytes_held() const noexcept;

  protocol::frame_credits credits;

 private:
  static constexpr std::size_t most_in_backlog = 11;  // As many as a connected link has credits for.

  static block allocate(std::size_t size) { return {static_cast<std::byte*>(allocate_block(size)), {size}}; }
  static stored_frame copy_of(std::span<const std::byte> records);
  static stored_frame copy_of_kept(std::span<const std::byte> records);
  [[nodiscard]] bool is_probing() const noexcept { return probe_due_ || credits.confirmed() < probe_credit_; }

  loop& owner_;
  deferred_work& progress_;
  std::size_t peer_frame_size_ = 256;
  block open_{nullptr, {}};
  frame_list backlog_;
  frame_list unconfirmed_;
  std::vector<std::byte, cached_allocator<std::byte>> parts_;
  std::uint64_t probe_credit_ = 0;
  std::size_t kept_since_probe_ = 0;  // In bytes.
  bool joining_ = false;
  bool keeping_ = false;
  bool probe_due_ = false;
  bool heartbeat_due_ = false;
  bool sent_since_tick_ = false;
};

}  // namespace cofab::detail
