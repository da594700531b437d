#include "fabric/shm_path.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include "fabric/shm_bridge.hpp"
#include "link/interfaces.hpp"
#include "loop/backstop.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr std::uint32_t depth = 32;  // Receives, and so messages on their way.
constexpr std::uint32_t repost_batch = 8;
constexpr std::size_t message_size = 512;

// A message's first byte is the slot that holds its packet, followed by the packet's size; or this, and the packet.
constexpr std::uint8_t in_message = shm_bridge::slot_count;

// Files are named after tokens, so no text of a peer's ever becomes a path.
std::string endpoint_name(std::uint64_t token) { return fmt::format("cofab-{:016x}", token); }
std::string bridge_name(std::uint64_t token) { return endpoint_name(token) + "-bridge"; }

// The provider crashes if it cannot make its file (2.6), or cannot fill it.
void require_room_for_file(const std::string& name) {
  constexpr std::size_t file_size = std::size_t{16} << 20U;
  const unique_fd trial(::shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR));
  if (!trial) raise_errno("no file could be made in /dev/shm");
  ::shm_unlink(name.c_str());
  struct statvfs space{};
  if (::fstatvfs(trial.get(), &space) != 0 || space.f_blocks == 0 || space.f_bavail * space.f_frsize >= file_size)
    return;
  raise(errc::out_of_resources,
        "opening a session takes {} bytes of /dev/shm, and {} are free: enlarge it (under Docker, with --shm-size)",
        file_size, space.f_bavail * space.f_frsize);
}

// The provider pads its file to a power of two by writing 7 MiB of zeros. A hole reads the same, and takes no memory.
void drop_padding(const std::string& name) noexcept {
  const unique_fd file(::shm_open(name.c_str(), O_RDWR, 0));
  const off_t end = ::lseek(file.get(), 0, SEEK_END);
  static constexpr std::array<std::byte, 32 << 10> zeros{};
  std::array<std::byte, zeros.size()> block{};
  off_t first = end;
  while (::pread(file.get(), block.data(), block.size(), first - std::ssize(block)) == std::ssize(block) &&
         std::memcmp(block.data(), zeros.data(), block.size()) == 0)
    first -= std::ssize(block);
  ::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first, end - first);
}

class shm_path final : public socket_path, poller {
 public:
  shm_path(loop& owner, duration spin, std::shared_ptr<fabric::nic> on, std::uint32_t index,
           const socket_address& peer);
  ~shm_path() override { close(); }

  std::span<std::byte> begin_packet(std::size_t wanted) override;
  void send_packet(std::size_t size) override;
  [[nodiscard]] bool shares_memory() const noexcept override { return true; }
  void stay_awake() noexcept override { poller::stay_awake(); }

 private:
  struct receive {
    fi_context2 scratch;
    std::array<std::byte, message_size> bytes;
  };

  [[nodiscard]] protocol::introduction introduce() const override;
  void meet(const protocol::introduction& other, bool dialled) override;
  void wake_fabric() noexcept override { wake(); }
  void leave_fabric() noexcept override;
  bool poll() override;
  bool may_sleep() override;
  void look_again() { wake(); }

  bool insert_peer();
  bool has_room() noexcept;
  void post_message();
  bool read();
  void on_message(std::span<const std::byte> message);
  void post_receive(receive& buffer);
  void remove_names() const noexcept;

  std::shared_ptr<fabric::nic> nic_;
  std::uint64_t token_ = random_value<std::uint64_t>();
  std::optional<std::uint64_t> peer_token_;
  std::array<receive, depth> receives_{};
  owned<fid_av> addresses_;
  owned<fid_cq> queue_;
  owned<fid_ep> endpoint_;
  std::unique_ptr<shm_bridge> bridge_;
  fi_addr_t destination_ = FI_ADDR_NOTAVAIL;

  std::array<std::byte, message_size> message_{};
  std::size_t unsent_size_ = 0;
  std::uint32_t sent_ = 0;
  std::uint32_t peer_reposted_ = 0;
  bool wants_room_ = false;
  bool wants_slot_ = false;

  std::array<receive*, depth> used_{};
  std::uint32_t used_count_ = 0;
  std::uint32_t reposted_ = 0;
  bool heard_ = false;
  backstop<shm_path, &shm_path::look_again> backstop_;
};

shm_path::shm_path(loop& owner, duration spin, std::shared_ptr<fabric::nic> on, std::uint32_t index,
                   const socket_address& peer)
    : socket_path(owner, index, peer), poller(owner, spin), nic_(std::move(on)), backstop_(owner, *this) {
  fid_domain* const domain = nic_->handle();
  fi_av_attr table{};
  table.count = 1;
  addresses_ = open<fid_av>("fi_av_open", [&](auto out) { return fi_av_open(domain, &table, out, nullptr); });
  fi_cq_attr completions{};
  completions.size = 2 * std::size_t{depth};
  completions.format = FI_CQ_FORMAT_MSG;
  queue_ = open<fid_cq>("fi_cq_open", [&](auto out) { return fi_cq_open(domain, &completions, out, nullptr); });

  const info_ptr info = duplicate(nic_->info());
  info->tx_attr->size = info->rx_attr->size = 2 * std::size_t{depth};
  endpoint_ = open<fid_ep>("fi_endpoint", [&](auto out) { return fi_endpoint(domain, info.get(), out, nullptr); });
  std::string name = endpoint_name(token_);
  check(fi_setname(&endpoint_->fid, name.data(), name.size() + 1), "fi_setname");
  check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  require_room_for_file(name);
  check(fi_enable(endpoint_.get()), "fi_enable");
  drop_padding(name);
  for (receive& buffer : receives_) post_receive(buffer);
}

protocol::introduction shm_path::introduce() const {
  return {
      .fabric = nic_->wire_name(), .token = token_, .packet_size = shm_bridge::slot_size, .address = {}, .data = {}};
}

// The acceptor inserts its peer later, once the peer is on the bridge and so cannot leave unnoticed.
void shm_path::meet(const protocol::introduction& other, bool dialled) {
  peer_token_ = other.token;
  bridge_ = std::make_unique<shm_bridge>(bridge_name(dialled ? other.token : token_), !dialled);
  if (!dialled) return;
  const shm_bridge::passage held = bridge_->enter_ours();
  if (!held || !insert_peer()) raise(errc::peer_lost, "the peer left during the handshake");
}

// libfabric 1.17 takes a name whose file has gone, and crashes on that peer's first message.
bool shm_path::insert_peer() {
  const std::string name = endpoint_name(peer_token_.value_or(0));
  return !bridge_->peer_left() && fi_av_insert(addresses_.get(), name.c_str(), 1, &destination_, 0, nullptr) == 1 &&
         ::access(("/dev/shm/" + name).c_str(), F_OK) == 0;
}

// Once both ends are mapped the names are of no use, and without them not even a killed process leaves a file.
void shm_path::remove_names() const noexcept {
  for (const std::uint64_t token : {token_, peer_token_.value_or(token_)}) ::shm_unlink(endpoint_name(token).c_str());
}

// The bridge stays mapped until the turn ends, since a packet in one of its slots may be being reported.
void shm_path::leave_fabric() noexcept {
  backstop_.stop();
  if (bridge_) bridge_->leave();
  endpoint_.reset();
  if (!heard_) remove_names();
}

std::span<std::byte> shm_path::begin_packet(std::size_t wanted) {
  wants_slot_ = wanted > small_packet;
  wants_room_ = !has_room();
  if (wants_room_) {
    wake();
    return {};
  }
  message_[0] = std::byte{in_message};
  if (!wants_slot_) return std::span(message_).subspan(1);
  try {
    const unsigned slot = bridge_->take_slot();
    message_[0] = static_cast<std::byte>(slot);
    return bridge_->our_slot(slot);
  } catch (const error& failure) {
    fail(failure.code(), failure.what());
    return {};
  }
}

// No message is sent without a receive for it, because the provider takes its lock to match one later.
bool shm_path::has_room() noexcept {
  if (sent_ - peer_reposted_ >= depth) peer_reposted_ = bridge_->peer_reposted();
  return unsent_size_ == 0 && sent_ - peer_reposted_ < depth && (!wants_slot_ || bridge_->has_free_slot());
}

void shm_path::send_packet(std::size_t size) {
  if (message_[0] == std::byte{in_message}) {
    unsent_size_ = 1 + size;
  } else {
    protocol::writer(&message_[1]).put(static_cast<std::uint32_t>(size));
    unsent_size_ = 1 + sizeof(std::uint32_t);
  }
  ++sent_;
  post_message();
  note_sent();
}

void shm_path::post_message() {
  ssize_t status = -FI_EAGAIN;
  if (const shm_bridge::passage held = bridge_->enter_theirs(); held && !bridge_->peer_left()) {
    status = fi_inject(endpoint_.get(), message_.data(), unsent_size_, destination_);
  }
  if (status == -FI_EAGAIN) return wake();
  unsent_size_ = 0;
  if (status == 0) return;
  fail(errc::peer_lost, fmt::format("fi_inject failed with {} ({})", status, fi_strerror(static_cast<int>(-status))));
}

void shm_path::post_receive(receive& buffer) {
  check(fi_recv(endpoint_.get(), buffer.bytes.data(), buffer.bytes.size(), nullptr, FI_ADDR_UNSPEC, &buffer),
        "fi_recv");
}

bool shm_path::poll() {
  if (closed() || !bridge_) return false;
  bool found = false;
  try {
    // Before reading, so that it does not stand between a message and its handler.
    if (used_count_ >= repost_batch) {
      for (receive* const buffer : std::span(used_).first(used_count_)) post_receive(*buffer);
      bridge_->publish_reposted(reposted_ += std::exchange(used_count_, 0));
    }
    found = bridge_->knocked() && read();
  } catch (const error& failure) {
    fail(failure.code(), failure.what());
  } catch (const protocol::violation& cause) {
    fail(errc::protocol_violation, fmt::format("the peer broke the protocol: {}", cause.what()));
  }
  if (closed()) return false;
  if (unsent_size_ != 0) post_message();
  if (!wants_room_ || !has_room()) return found;
  wants_room_ = false;
  backstop_.stop();
  report_room();
  return true;
}

bool shm_path::read() {
  std::array<fi_cq_msg_entry, depth> entries;  // NOLINT(*-member-init): filled by the read
  ssize_t count = 0;
  {
    const shm_bridge::passage held = bridge_->enter_ours();
    // The first thing from a peer makes the provider write to that peer's memory.
    if (!held || (!heard_ && bridge_->peer_left())) return false;
    if (destination_ == FI_ADDR_NOTAVAIL && !insert_peer()) raise(errc::peer_lost, "the connection ended");
    count = fi_cq_read(queue_.get(), entries.data(), entries.size());
  }
  if (count == -FI_EAGAIN) return false;
  check(count, "fi_cq_read");
  if (!std::exchange(heard_, true)) remove_names();
  backstop_.stop();
  for (const fi_cq_msg_entry& entry : std::span(entries).first(static_cast<std::size_t>(count))) {
    auto* const buffer = static_cast<receive*>(entry.op_context);
    used_[used_count_++] = buffer;
    on_message(std::span(buffer->bytes).first(std::min(entry.len, message_size)));
  }
  return true;
}

void shm_path::on_message(std::span<const std::byte> message) {
  protocol::reader in(message);
  std::uint8_t slot = 0;
  in.get(slot);
  if (slot == in_message) return deliver(in.rest());
  std::uint32_t size = 0;
  in.get(size);
  if (slot > in_message || size > shm_bridge::slot_size) throw protocol::violation("it named a slot that there is not");
  deliver(bridge_->their_slot(slot).first(size));
  bridge_->give_back_their_slot(slot);
}

bool shm_path::may_sleep() {
  if (closed()) return true;
  ask_to_be_woken();
  wants_room_ || unsent_size_ != 0 ? backstop_.keep_trying() : backstop_.stop();
  return true;
}

}  // namespace

std::shared_ptr<socket_path> make_shm_path(loop& owner, duration spin, std::shared_ptr<nic> on, std::uint32_t index,
                                           const socket_address& peer) {
  return std::make_shared<shm_path>(owner, spin, std::move(on), index, peer);
}

}  // namespace cofab::detail::fabric
