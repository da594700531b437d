#include "staging/staged_link.hpp"

#include <bit>

#include "support/log.hpp"
#include "support/streaming_copy.hpp"

namespace cofab::detail {
namespace {

using protocol::violation;

constexpr std::size_t most_copied_in_a_turn = std::size_t{512} << 10U;
constexpr std::size_t most_replies = max_transfer_posts * rma_post::max_spans;

/// Tells a function that reports whether the link outlived the report.
class survival {
 public:
  explicit survival(bool*& hook) noexcept : hook_(hook) { hook_ = &destroyed_; }
  survival(const survival&) = delete;
  survival& operator=(const survival&) = delete;
  ~survival() {
    if (!destroyed_) hook_ = nullptr;
  }
  explicit operator bool() const noexcept { return !destroyed_; }

 private:
  bool*& hook_;
  bool destroyed_ = false;
};

}  // namespace

class staged_link::packet_writer {
 public:
  packet_writer(std::span<std::byte> room, std::uint32_t number, bool shared = false) noexcept
      : room_(room), shared_(shared) {
    protocol::writer(room.data()).put(number);
  }

  /// Whether any record fits, with a byte of payload.
  [[nodiscard]] bool has_room() const noexcept { return room_.size() - size_ > longest_header; }

  /// How much of a payload fits.
  template <class Record>
  [[nodiscard]] std::size_t fit(std::size_t payload) const noexcept {
    return std::min(payload, room_.size() - size_ - protocol::encoded_size(Record{}));
  }

  template <class Record>
  void put(const Record& record) noexcept {
    std::byte* const payload = protocol::encode_fields(record, 0, room_.data() + size_);
    size_ += protocol::encoded_size(record);
    if constexpr (protocol::with_payload<Record>) {
      if (shared_ && record.payload.size() >= smallest_streamed) return streaming_copy(payload, record.payload);
      protocol::writer(payload).put_bytes(record.payload);
    }
  }

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  static constexpr std::size_t longest_header = 28;

 private:
  static constexpr std::size_t smallest_streamed = 8192;

  std::span<std::byte> room_;
  bool shared_;
  std::size_t size_ = protocol::packet_header_size;
};

bool staged_link::job::advance_local(std::size_t size) noexcept {
  post.local[local].data += size;
  post.local[local].size -= size;
  if (post.local[local].size == 0) ++local;
  return local == post.local_count;
}

bool staged_link::job::advance_remote(std::size_t size) noexcept {
  post.remote[remote].address += size;
  post.remote[remote].size -= size;
  if (post.remote[remote].size == 0) ++remote;
  return remote == post.remote_count;
}

staged_link::job& staged_link::job_queue::add(job::kind what, const rma_post& spans) {
  job& made = *std::make_unique<job>(what, spans).release();
  push_back(made);
  return made;
}

staged_link::staged_link(loop& owner, std::shared_ptr<packet_path> path, std::shared_ptr<const staged_domain> keys)
    : owner_(owner), path_(std::move(path)), keys_(std::move(keys)), progress_(*this) {}

staged_link::~staged_link() {
  if (destroyed_) *destroyed_ = true;
  path_->close();
  owner_.release_later(std::move(path_));
}

void staged_link::fail(std::error_code code, std::string reason) {
  if (failure_) return;
  failure_ = code;
  reason_ = std::move(reason);
  owner_.defer(progress_);
}

// What a NIC does about a bad key.
void staged_link::refuse_access() { fail(errc::peer_lost, "the peer named memory that it has no access to"); }

void staged_link::progress() {
  if (failure_) return events_->on_broken(failure_, reason_);
  send_queued();
  const survival alive(destroyed_);
  for (std::uint32_t slots = std::exchange(sent_, 0); alive && slots != 0; slots &= slots - 1) {
    events_->on_sent(static_cast<unsigned>(std::countr_zero(slots)));
  }
}

// Sending

bool staged_link::post_send(local_span frame, unsigned slot) {
  posts_.add(job::kind::frame, {.local = {frame}, .remote = {}, .local_count = 1, .slot = slot});
  send_queued();
  return true;
}

bool staged_link::inject(std::span<const std::byte> frame) {
  const std::span<std::byte> room = has_work() ? std::span<std::byte>() : path_->begin_packet(frame.size());
  if (room.empty()) {
    job& queued = posts_.add(job::kind::frame, {.local = {}, .remote = {}, .local_count = 1});
    protocol::writer(queued.copy.data()).put_bytes(frame);
    queued.post.local[0] = {queued.copy.data(), frame.size(), nullptr};
    send_queued();
    return true;
  }
  packet_writer out(room, next_packet_++);
  out.put(protocol::frame_part{1, frame});
  path_->send_packet(out.size());
  return true;
}

// Left for the end of the turn, so that small transfers share packets.
bool staged_link::post_rma(const rma_post& post) {
  posts_.add(post.reading ? job::kind::read : job::kind::write, post);
  owner_.defer(progress_);
  return true;
}

bool staged_link::post_atomic(const atomic_post& /*post*/) {
  fail(errc::not_supported, "a connectionless link has no native atomics");
  return false;
}

std::size_t staged_link::wanted_room() noexcept {
  std::size_t wanted = 2 * packet_writer::longest_header;
  for (job_queue* const queue : {&posts_, &replies_}) {
    for (const job& next : *queue) {
      wanted += packet_writer::longest_header * std::max(next.post.local_count, next.post.remote_count);
      if (next.what == job::kind::reply) wanted += next.post.remote[0].size;
      for (const local_span& part : next.post.local) wanted += next.what == job::kind::read ? 0 : part.size;
      if (wanted > packet_path::small_packet) return packet_path::largest_packet;
    }
  }
  return wanted;
}

void staged_link::send_queued() {
  for (std::size_t copied = 0; has_work() && !failure_;) {
    if (copied >= most_copied_in_a_turn) return owner_.defer(progress_);
    const std::span<std::byte> room = path_->begin_packet(wanted_room());
    if (room.empty()) return;
    packet_writer out(room, next_packet_++, path_->shares_memory());
    if (landed_ != 0) out.put(protocol::writes_landed{std::exchange(landed_, 0)});
    // They take turns to go first, so that the peer's reads cannot starve our frames.
    const bool replies_first = next_packet_ % 2 == 0;
    fill(out, replies_first ? replies_ : posts_);
    fill(out, replies_first ? posts_ : replies_);
    path_->send_packet(out.size());
    copied += out.size();
  }
}

void staged_link::fill(packet_writer& out, job_queue& from) {
  while (!from.empty() && out.has_room() && !failure_) {
    job& next = from.front();
    if (next.what == job::kind::read) {
      if (put_read(out, next)) reads_.push_back(next);
    } else if (next.what == job::kind::frame   ? put_frame(out, next)
               : next.what == job::kind::write ? put_write(out, next)
                                               : put_reply(out, next)) {
      from.drop_front();
    }
  }
}

// Each of these adds one record, and returns whether it was the job's last.

bool staged_link::put_frame(packet_writer& out, job& frame) {
  const local_span left = frame.post.local[0];
  const std::size_t size = out.fit<protocol::frame_part>(left.size);
  const bool last = frame.advance_local(size);
  out.put(protocol::frame_part{static_cast<std::uint8_t>(last), {left.data, size}});
  if (last && frame.post.slot != rma_post::silent) {
    sent_ |= 1U << frame.post.slot;
    owner_.defer(progress_);
  }
  return last;
}

bool staged_link::put_write(packet_writer& out, job& write) {
  const local_span from = write.post.local[write.local];
  const remote_span to = write.post.remote[write.remote];
  const std::size_t size = out.fit<protocol::write_part>(std::min(from.size, to.size));
  write.advance_remote(size);
  const bool last = write.advance_local(size);
  const unsigned slot = last ? write.post.slot : rma_post::silent;
  out.put(protocol::write_part{to.key, to.address, static_cast<std::uint8_t>(slot), {from.data, size}});
  if (slot != rma_post::silent) writing_ |= std::uint64_t{1} << slot;
  return last;
}

bool staged_link::put_read(packet_writer& out, job& read) {
  const remote_span from = read.post.remote[read.remote];
  out.put(protocol::read_request{from.key, from.address, from.size});
  return read.advance_remote(from.size);
}

bool staged_link::put_reply(packet_writer& out, job& reply) {
  const std::byte* const memory = keys_->resolve(reply.post.remote[0], false);
  if (!memory) {
    refuse_access();
    return false;
  }
  const std::size_t size = out.fit<protocol::read_part>(reply.post.remote[0].size);
  out.put(protocol::read_part{{memory, size}});
  path_->stay_awake();
  if (!reply.advance_remote(size)) return false;
  --reply_count_;
  return true;
}

// Receiving

bool staged_link::post_receive(local_span frame, unsigned slot, bool /*more*/) {
  receives_[receives_posted_++ % receive_slots] = {frame, slot};
  return true;
}

void staged_link::on_packet(std::span<const std::byte> packet) {
  if (failure_) return;
  const survival alive(destroyed_);
  const auto handle = [&](const auto& record, std::uint8_t /*lane*/) {
    if (alive && !failure_) on_record(record);
  };
  try {
    protocol::reader in(packet);
    std::uint32_t number = 0;
    in.get(number);
    if (!order_.arrived(number, in.rest())) return;
    protocol::parse_packet(in, handle);
    while (alive && order_.has_next()) protocol::parse_packet(protocol::reader(order_.take_next()), handle);
  } catch (const violation& cause) {
    if (alive) fail(errc::protocol_violation, fmt::format("the peer broke the protocol: {}", cause.what()));
  }
}

void staged_link::on_record(const protocol::frame_part& record) {
  if (receives_used_ == receives_posted_) throw violation("it sent a frame without a credit");
  const auto [buffer, slot] = receives_[receives_used_ % receive_slots];
  if (record.payload.size() > buffer.size - frame_filled_) throw violation("it sent a frame larger than agreed");
  protocol::writer(buffer.data + frame_filled_).put_bytes(record.payload);
  frame_filled_ += record.payload.size();
  if (record.last == 0) return;
  ++receives_used_;
  events_->on_received(slot, std::exchange(frame_filled_, 0));
}

void staged_link::on_record(const protocol::write_part& record) {
  if (record.slot > rma_post::silent) throw violation("it named a slot that does not exist");
  std::byte* const memory = keys_->resolve({record.address, record.payload.size(), record.key}, true);
  if (!memory) return refuse_access();
  protocol::writer(memory).put_bytes(record.payload);
  path_->stay_awake();
  if (record.slot == rma_post::silent) return;
  landed_ |= std::uint64_t{1} << record.slot;
  owner_.defer(progress_);
}

void staged_link::on_record(const protocol::writes_landed& record) {
  if ((record.number & ~writing_) != 0) throw violation("it confirmed a write that was never made");
  writing_ &= ~record.number;
  const bool& destroyed = *destroyed_;
  for (std::uint64_t slots = record.number; !destroyed && slots != 0; slots &= slots - 1) {
    events_->on_transferred(static_cast<unsigned>(std::countr_zero(slots)));
  }
}

void staged_link::on_record(const protocol::read_request& record) {
  if (++reply_count_ > most_replies) throw violation("it has too many reads unanswered");
  replies_.add(job::kind::reply,
               {.local = {}, .remote = {{{record.address, record.size, record.key}}}, .remote_count = 1});
  owner_.defer(progress_);
}

void staged_link::on_record(const protocol::read_part& record) {
  // A read's first spans can be answered while its last has yet to be asked for.
  const bool half_asked = !posts_.empty() && posts_.front().what == job::kind::read && posts_.front().remote != 0;
  if (reads_.empty() && !half_asked) throw violation("it answered a read that was never made");
  job& read = reads_.empty() ? posts_.front() : reads_.front();
  path_->stay_awake();
  for (protocol::reader in(record.payload); !in.rest().empty();) {
    const local_span into = read.post.local[read.local];
    const std::size_t size = std::min(into.size, in.rest().size());
    protocol::writer(into.data).put_bytes(in.take(size));
    if (!read.advance_local(size)) continue;
    if (!in.rest().empty() || reads_.empty()) throw violation("it answered a read with too many bytes");
    const unsigned slot = read.post.slot;
    reads_.drop_front();
    return events_->on_transferred(slot);
  }
}

}  // namespace cofab::detail
