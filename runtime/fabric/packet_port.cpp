#include "fabric/packet_port.hpp"

#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr std::size_t token_size = sizeof(std::uint64_t);
constexpr std::uint64_t member_mask = 0xff;  // A token's low bits say which runtime's it is.

}  // namespace

shared_path::shared_path(std::shared_ptr<packet_port> port, const side_route& route)
    : socket_path(port->owner(), route), port_(std::move(port)) {
  ours_.fabric = port_->endpoint_->on().wire_name();
  ours_.packet_size = static_cast<std::uint32_t>(port_->endpoint_->buffer_size() - token_size);
  ours_.receive_context = port_->contexts_.receive_context;
  ours_.address = port_->endpoint_->address();
  ours_.token = port_->join(*this);
}

void shared_path::meet(const protocol::introduction& other) {
  if (other.packet_size < small_packet) raise(errc::incompatible_peer, "its packets are too small");
  peer_token_ = other.token;
  packet_size_ = std::min(other.packet_size, ours_.packet_size);
  peer_ = port_->endpoint_->insert(other.address, peer());
  destination_ = port_->endpoint_->destination(peer_, other.receive_context);
  line_ = &port_->lines_[destination_];
}

void shared_path::stay_awake() noexcept { port_->stay_awake(); }

void shared_path::wake_fabric() noexcept {
  port_->stirring_.push_back(*this);
  port_->wake();
}

void shared_path::poll_fabric() { port_->poll(); }

void shared_path::leave_fabric() noexcept {
  for (; !in_flight_.empty(); ++port_->abandoned_) in_flight_.pop_front().sender = nullptr;
  if (awaits_buffer_) std::erase(port_->awaiting_buffers_, this);
  if (in_line_) port_->in_lines_ -= std::erase(line_->waiting, this);
  for (packet_buffer* const held : {next_, granted_}) {
    if (held) port_->give_back(*held);
  }
  if (has_place_) port_->give_up_place(*line_);
  if (peer_ != FI_ADDR_NOTAVAIL) port_->endpoint_->release(peer_);
  port_->leave(*this);
}

bool shared_path::take_place() {
  if (has_place_ || in_line_) return has_place_;
  has_place_ = line_->in_flight < port_->endpoint_->sends_per_peer();
  in_line_ = !has_place_;
  has_place_ ? (void)++line_->in_flight : line_->waiting.push_back(this);
  if (in_line_) ++port_->in_lines_;
  return has_place_;
}

std::span<std::byte> shared_path::begin_packet() {
  wants_room_ = next_ != nullptr || awaits_buffer_ || !take_place();
  if (wants_room_) return {};
  try {
    next_ = granted_ ? std::exchange(granted_, nullptr) : port_->take_buffer();
  } catch (const error& failure) {
    fail(failure.code(), failure.what());
    return {};
  }
  if (!next_) {
    port_->awaiting_buffers_.push_back(this);
    wants_room_ = awaits_buffer_ = true;
    return {};
  }
  next_->size = 0;
  return {protocol::writer(next_->data).put(peer_token_).position(), packet_size_};
}

void shared_path::send_packet(std::size_t size) {
  next_->size = token_size + size;
  post();
  note_sent();
}

void shared_path::post() {
  const iovec bytes{next_->data, next_->size};
  const fi_msg message{&bytes, &next_->mr_desc, 1, destination_, &next_->context, 0};
  const ssize_t status = fi_sendmsg(port_->contexts_.transmit, &message, FI_COMPLETION);
  port_->wake();  // A post can leave the provider with work that its fd does not announce.
  if (status == -FI_EAGAIN) return wake_fabric();
  if (status != 0) {
    port_->give_back(*std::exchange(next_, nullptr));
    return fail(errc::peer_lost, "fi_sendmsg failed with " + describe_failure(status));
  }
  next_->sender = this;
  next_->line = line_;
  has_place_ = false;
  in_flight_.push_back(*std::exchange(next_, nullptr));

  ++port_->in_flight_;
}

void shared_path::retry() {
  if (next_ && next_->size != 0) post();
  if (!next_ && !in_line_ && !awaits_buffer_ && std::exchange(wants_room_, false)) report_room();
}

packet_port::packet_port(loop& owner, duration spin, std::shared_ptr<shared_endpoint> endpoint, std::size_t member)
    : poller(owner, spin),
      endpoint_(std::move(endpoint)),
      member_(member),
      contexts_(endpoint_->contexts_of(member)),
      backstop_(owner, *this) {}

packet_port::~packet_port() {
  unwatch();
  endpoint_->abandon(in_flight_);
}

// The endpoint stays open between sessions, since opening one is slow, but then it does not keep run() going.
std::uint64_t packet_port::join(shared_path& path) {
  if (paths_.empty() && contexts_.wait_fd >= 0) watch(contexts_.wait_fd);
  const std::uint64_t token = (random_value<std::uint64_t>() & ~member_mask) | member_;
  paths_.emplace(token, &path);
  return token;
}

void packet_port::leave(shared_path& path) noexcept {
  path.unlink();
  paths_.erase(path.ours_.token);
  if (!paths_.empty()) return;
  unwatch();
  backstop_.stop();
}

packet_buffer* packet_port::take_buffer() {
  if (!awaiting_buffers_.empty()) return nullptr;
  if (free_.empty()) {
    free_.reserve(send_buffers_ + endpoint_->slab_size());  // So that giving one back never allocates.
    try {
      for (packet_buffer& fresh : endpoint_->add_buffers(endpoint_->slab_size())) free_.push_back(&fresh);
    } catch (const error&) {
      if (send_buffers_ == abandoned_) throw;
      return nullptr;
    }
    send_buffers_ += free_.size();
  }
  packet_buffer* const taken = free_.back();
  free_.pop_back();
  return taken;
}

void packet_port::give_back(packet_buffer& buffer) noexcept {
  if (awaiting_buffers_.empty()) return free_.push_back(&buffer);
  shared_path& next = *awaiting_buffers_.front();
  awaiting_buffers_.pop_front();
  next.awaits_buffer_ = false;
  next.granted_ = &buffer;
  next.wake_fabric();
}

void packet_port::take_forwarded(std::vector<std::byte> packet) {
  forwarded_.push_back(std::move(packet));
  wake();
}

bool packet_port::poll() {
  if (failed_) return false;
  bool found = read(contexts_.queue);
  endpoint_->log_stray_errors(*contexts_.queue);
  if (contexts_.shared_queue) found = read(contexts_.shared_queue) || found;
  for (const std::vector<std::byte>& packet : std::exchange(forwarded_, {})) dispatch(packet);
  std::erase_if(unposted_, [this](packet_buffer* buffer) {
    return shared_endpoint::post_receive(contexts_.receive, *buffer, endpoint_->buffer_size());
  });
  list<shared_path> visiting;
  for (visiting.splice(stirring_); !visiting.empty();) {
    shared_path& path = visiting.front();
    stirring_.push_back(path);
    path.retry();
  }
  if (found) backstop_.stop();
  return found;
}

bool packet_port::read(fid_cq* queue) {
  std::array<fi_cq_msg_entry, 32> entries;  // NOLINT(*-member-init): filled by the read
  errno = 0;                                // As in event_queue::read_one.
  const ssize_t count = fi_cq_read(queue, entries.data(), entries.size());
  for (const fi_cq_msg_entry& entry : std::span(entries).first(static_cast<std::size_t>(std::max<ssize_t>(count, 0))))
    on_completion(entry.op_context, entry.len, nullptr);
  if (reads_.lasts(count)) give_up("fi_cq_read", count);
  if (count != -FI_EAVAIL) return count > 0;
  for (fi_cq_err_entry failed{}; fi_cq_readerr(queue, &failed, 0) > 0; failed = {}) {
    reads_ = {};
    on_completion(failed.op_context, 0, &failed);
  }
  return true;
}

void packet_port::give_up(const char* call, long status) {
  failed_ = true;
  unwatch();
  backstop_.stop();
  std::vector<std::uint64_t> tokens;
  tokens.reserve(paths_.size());
  for (const auto& [token, path] : paths_) tokens.push_back(token);
  for (const std::uint64_t token : tokens) {
    if (const auto found = paths_.find(token); found != paths_.end())
      found->second->fail(classify_refusal(status),
                          fmt::format("{} keeps failing with {}", call, describe_failure(status)));
  }
}

void packet_port::on_completion(void* context, std::size_t size, const fi_cq_err_entry* failed) {
  if (!context) return;
  packet_buffer& buffer = *static_cast<packet_buffer::posted*>(context)->of;
  if (!buffer.receives) return on_sent(buffer, failed);
  // A failed receive names no sender. If it was a session's packet, that session's silence ends it.
  unposted_.push_back(&buffer);
  if (!failed && size <= endpoint_->buffer_size()) dispatch({buffer.data, size});
}

void packet_port::on_sent(packet_buffer& buffer, const fi_cq_err_entry* failed) {
  --in_flight_;
  buffer.unlink();
  const nic& on = endpoint_->on();
  shared_path* const sender = buffer.sender;
  if (failed && on.row().loss_is_final && failed->prov_errno != on.row().no_such_endpoint) lost_a_message_ = true;
  give_up_place(*buffer.line);
  give_back(buffer);
  if (!sender) return (void)--abandoned_;
  if (!failed) return;
  const std::string_view remedy = on.row().remedy_for_silence;
  sender->fail(errc::peer_lost,
               fmt::format("the provider reported {}{}{}", describe_error(on, *contexts_.queue, *failed),
                           remedy.empty() ? "" : "; ", remedy));
}

void packet_port::give_up_place(peer_line& line) noexcept {
  if (line.waiting.empty()) return (void)--line.in_flight;
  shared_path& next = *line.waiting.front();
  line.waiting.pop_front();
  --in_lines_;
  next.in_line_ = false;
  next.has_place_ = true;
  next.wake_fabric();
}

void packet_port::dispatch(std::span<const std::byte> packet) {
  if (packet.size() < token_size) return;
  std::uint64_t token = 0;
  protocol::reader(packet).get(token);
  if (const auto found = paths_.find(token); found != paths_.end()) {
    found->second->deliver(packet.subspan(token_size));
  } else if (contexts_.shared_queue && (token & member_mask) != member_) {
    endpoint_->forward(token & member_mask, packet);
  }
}

bool packet_port::may_sleep() {
  if (paths_.empty() || failed_) return true;
  const bool has_fd = contexts_.wait_fd >= 0;
  fid* queue = &contexts_.queue->fid;
  errno = 0;
  const int status = has_fd ? fi_trywait(endpoint_->on().fabric(), &queue, 1) : 0;
  if (waits_.lasts(status)) give_up("fi_trywait", status);
  if (status == -FI_EAGAIN || failed_) return failed_;
  for (auto next = stirring_.begin(); next != stirring_.end();) {
    shared_path& path = *next;
    ++next;
    if (!has_fd) path.ask_to_be_woken();
    if (!path.next_) path.unlink();
  }
  // An abandoned send matters only while it holds a place or a buffer that another session waits for.
  const bool in_the_way = in_lines_ != 0 || !awaiting_buffers_.empty();
  const bool awaits_completions = !has_fd && in_flight_ > (in_the_way ? 0 : abandoned_);
  !stirring_.empty() || !unposted_.empty() || awaits_completions ? backstop_.keep_trying() : backstop_.stop();
  return true;
}

}  // namespace cofab::detail::fabric
