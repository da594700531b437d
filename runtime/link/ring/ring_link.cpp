#include "link/ring/ring_link.hpp"

#include <sys/socket.h>

#include "support/log.hpp"

namespace cofab::detail {
namespace {

using step = protocol::ring_writer::step;

constexpr std::size_t most_read_in_a_poll = std::size_t{128} << 10U;
constexpr std::size_t growth = 4;
constexpr std::size_t largest_exchange = std::size_t{8} << 10U;

const domain_traits& ring_traits() {
  static const auto& traits =
      *new domain_traits{.provider = "shm", .name = "shm", .target_moves_data = true, .exposure_hazard = {}};
  return traits;
}

}  // namespace

ring_link::ring_link(loop& owner, duration spin, unique_fd socket, const unique_fd& file, protocol::role side,
                     registry& limits, const socket_address& address)
    : frame_link(owner, ring_traits()),
      socket_(std::move(socket)),
      memory_(std::in_place, file, side, limits),
      out_(memory_->outgoing()),
      in_(memory_->incoming()),
      peer_(address),
      rings_(*this, spin),
      bell_(*this) {}

void ring_link::start(std::span<const std::byte> /*data*/) {
  bell_.watch(socket_.get());
  rings_.wake();
}

void ring_link::close() noexcept {
  bell_.unwatch();
  ::shutdown(socket_.get(), SHUT_RDWR);  // A forked child holds it too, so closing alone would tell the peer nothing.
  socket_ = {};
  memory_.reset();
}

// Sending

std::span<std::byte> ring_link::begin_frame(std::size_t wanted) {
  frame_is_open_ = out_.room().size() >= wanted || make_room(wanted);
  if (frame_is_open_) return out_.room();
  room_wanted_ = std::max(room_wanted_, wanted);
  rings_.stay_awake();
  return {};
}

bool ring_link::make_room(std::size_t wanted) noexcept {
  for (bool wrapped = false;;) {
    const step next = out_.find_room(wanted, may_grow_);
    if (next == step::grow) {
      const std::size_t larger = std::min(growth * out_.used(), protocol::ring_control::memory_size);
      may_grow_ = memory_->back(larger);
      if (may_grow_) out_.use(larger);
    } else if (next == step::wrap && !std::exchange(wrapped, true)) {
      out_.wrap();
      std::atomic_thread_fence(std::memory_order_seq_cst);
      wake_peer(out_.control().reader_asleep);
    } else {
      return next == step::write;
    }
  }
}

void ring_link::fill(std::byte* place, std::span<const std::byte> bytes) noexcept {
  copies_.bypasses_cache() ? copy_past_cache(place, bytes) : frame_link::fill(place, bytes);
  copies_.note_copy(bytes.size(), owner_.now());
}

void ring_link::send_frame(std::size_t size) {
  frame_is_open_ = false;
  records_since_tick_ = true;
  publish(size);
  rings_.stay_awake();
  // Bulk is left alone, since polling for it at once was measured to halve its speed.
  const std::size_t answered = std::exchange(bytes_since_send_, 0);
  if (answered != 0 && answered + size <= largest_exchange) rings_.expect_answer();
  out_.expect(size);
}

// Either the reader sees the entry after saying that it sleeps, or we see that it does.
void ring_link::publish(std::size_t size) noexcept {
  out_.publish(size);
  ++counts_->frames_sent;
  sent_since_tick_ = true;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_peer(out_.control().reader_asleep);
}

// A send that fails finds the socket full of these bytes, or the peer gone.
void ring_link::wake_peer(std::atomic<std::uint32_t>& asleep) noexcept {
  if (asleep.load(std::memory_order_relaxed) != 0 && asleep.exchange(0) != 0)
    ::send(socket_.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

// An idle ring wraps early with its heartbeat, and gives its pages back once the reader has followed.
void ring_link::tick() {
  may_grow_ = true;
  if (frame_is_open_) return;
  if (!std::exchange(records_since_tick_, false) && room_wanted_ == 0) {
    out_.use(protocol::ring_control::least_used);
    if (out_.within_used()) memory_->shrink();
  }
  if (!std::exchange(sent_since_tick_, false) && make_room(0)) publish(0);
}

// Receiving

bool ring_link::poll_rings() {
  if (std::exchange(asked_to_be_woken_, false)) {
    in_.control().reader_asleep.store(0, std::memory_order_relaxed);
    out_.control().writer_asleep.store(0, std::memory_order_relaxed);
  }
  bool found = in_.poll();
  if (found && !read_frames()) return true;
  wake_peer(in_.control().writer_asleep);  // `may_sleep` catches a request that this misses.
  if (room_wanted_ != 0 && (frame_is_open_ || make_room(room_wanted_))) {
    room_wanted_ = 0;
    found = true;
    events_->on_writable();
  }
  if (!found && peer_gone_) events_->on_broken(errc::peer_lost, connection_ended);
  return found;
}

// Returns whether the link is still open.
bool ring_link::read_frames() {
  std::size_t bytes = 0;
  do {
    std::span<const std::byte> records;
    try {
      records = in_.take();
    } catch (const protocol::violation& cause) {
      events_->on_broken(errc::protocol_violation, cause.reason());
      return false;
    }
    if (!records.empty()) {
      rings_.stay_awake();
      bytes_since_send_ += records.size();
    }
    events_->on_frame(records);
    if (!events_) return false;
    in_.release();
    bytes += protocol::ring_control::extent(records.size());
    // Reading far ahead of the handlers would only push their messages out of the cache.
  } while (bytes < most_read_in_a_poll && !owner_.has_ready() && in_.ready());
  return true;
}

bool ring_link::may_sleep() noexcept {
  asked_to_be_woken_ = true;
  in_.control().reader_asleep.store(1, std::memory_order_relaxed);
  if (room_wanted_ != 0) out_.control().writer_asleep.store(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_peer(in_.control().writer_asleep);
  return !in_.ready() && (room_wanted_ == 0 || (!frame_is_open_ && !make_room(room_wanted_)));
}

bool ring_link::read_socket() {
  std::array<std::byte, 256> ignored;  // NOLINT(*-member-init): only written to
  const ssize_t count = ::recv(socket_.get(), ignored.data(), ignored.size(), MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
    peer_gone_ = true;
    bell_.unwatch();
  }
  rings_.wake();
  return false;
}

}  // namespace cofab::detail
