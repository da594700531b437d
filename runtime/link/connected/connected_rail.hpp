#pragma once

#include "link/connected/connected_link.hpp"

namespace cofab::detail {

/// A rail over a queue pair. Its records travel as a connected link's do, and arrive after the writes posted before
/// them.
class connected_rail final : public rail_link, connected_link::borrower {
 public:
  connected_rail(loop& owner, link_ptr<connected_link> frames, frame_pool& for_atomics) noexcept
      : rail_link(owner, frames->traits()), frames_(std::move(frames)), for_atomics_(for_atomics) {
    frames_->lend_pair_to(*this);
  }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return frames_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return frames_->peer(); }
  [[nodiscard]] socket_address local() const noexcept override { return frames_->local(); }
  void report_to(link_events& events, session_stats& counts) noexcept override { frames_->report_to(events, counts); }
  void start(std::span<const std::byte> data) override { frames_->start(data); }
  void learn_peer(std::uint32_t receives, std::size_t size) noexcept override { frames_->learn_peer(receives, size); }
  void tick() override { frames_->tick(); }
  [[nodiscard]] std::size_t bytes_held() const noexcept override { return frames_->bytes_held() + words_.size(); }

  bool post_rma(const rma_post& post) override {
    assert(post.local_count <= traits_.local_spans && post.remote_count <= traits_.remote_spans);
    return frames_->post_in_order([&post](queue_pair& pair) { return pair.post_rma(post); });
  }

  bool post_atomic(const atomic_post& post) override {
    assert(traits_.native_atomics && post.slot < transfer_slots);
    return frames_->post_in_order([this, &post](queue_pair& pair) {
      if (!words_) words_ = for_atomics_.take();
      protocol::writer(words_of(post.slot)).put(post.operand, post.comparand);
      return pair.post_atomic(post, {words_of(post.slot), words_size, words_.local_key()});
    });
  }

  bool send_records(std::span<const std::byte> records) override {
    const std::span<std::byte> room = frames_->begin_frame(records.size());
    if (room.empty()) return false;
    protocol::writer(room.data()).put_bytes(records);
    frames_->send_frame(records.size());
    return true;
  }

  void sever() noexcept override { frames_->sever(); }

 private:
  static constexpr std::size_t words_size = 24;  // An atomic's operand, comparand and result.
  static_assert(transfer_slots * words_size <= protocol::small_frame_size);

  [[nodiscard]] std::byte* words_of(unsigned slot) const noexcept { return words_.data() + (slot * words_size); }

  void on_transferred(unsigned slot) override {
    std::uint64_t fetched = 0;
    if (words_) std::memcpy(&fetched, words_of(slot) + 16, sizeof fetched);
    transfers_->on_transferred(slot, fetched);
  }

  void close() noexcept override {
    frames_.reset();
    words_ = {};
  }

  link_ptr<connected_link> frames_;
  frame_pool& for_atomics_;
  frame_pool::frame words_;
};

}  // namespace cofab::detail
