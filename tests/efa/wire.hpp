// The network: one file that every process maps. Nothing in it is a lock, so a process may stop or die anywhere.
#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <chrono>
#include <filesystem>
#include <memory>

#include "controls.hpp"
#include "support/unique_fd.hpp"

namespace efa_stand_in {

using clock = std::chrono::steady_clock;

constexpr unsigned most_devices = 8;
constexpr unsigned most_queue_pairs = 512;
constexpr std::size_t largest_packet = 8928;
constexpr std::size_t largest_transfer = std::size_t{1} << 20U;
constexpr std::size_t packets_per_mailbox = 512;
constexpr std::size_t transfers_per_mailbox = 4;

struct packet {
  clock::time_point sent;
  clock::time_point arrives;
  std::uint32_t from_device;
  std::uint32_t from_queue_pair;
  std::uint32_t size;
  std::array<std::byte, largest_packet> bytes;
};

/// A read or write, which the initiator puts in the target's mailbox.
struct transfer {
  enum class stage : std::uint8_t { free, filling, asked, serving, answered, abandoned };

  std::atomic<stage> now;
  bool writing;
  status answer;
  std::uint32_t from_device;
  std::uint32_t key;
  std::uint32_t size;
  std::uint64_t address;

  bool advance(stage from, stage to) noexcept { return now.compare_exchange_strong(from, to); }
};

/// What others can see of a queue pair.
struct mailbox {
  using packet_set = std::array<std::atomic<std::uint64_t>, packets_per_mailbox / 64>;

  std::atomic<std::uint64_t> incarnation;  // 0 while it takes nothing.
  std::uint32_t device;
  std::uint32_t q_key;
  std::uint32_t bell;
  std::atomic<bool> rings_for_packets;
  std::atomic<std::int32_t> unclaimed_receives;
  packet_set taken;
  packet_set filled;
  std::array<transfer, transfers_per_mailbox> transfers;
};

struct alignas(4096) mailbox_contents {
  std::array<packet, packets_per_mailbox> packets;
  std::array<std::array<std::byte, largest_transfer>, transfers_per_mailbox> transferred;
};

class wire {
 public:
  /// Throws std::system_error.
  explicit wire(const std::filesystem::path& file);

  /// An empty mailbox, which is this process's until it is released or the process ends. Throws std::system_error.
  std::uint32_t claim();
  void open(std::uint32_t number) noexcept;
  void release(std::uint32_t number) noexcept;
  /// 0 if the mailbox is closed, or its process has ended.
  [[nodiscard]] std::uint64_t incarnation(std::uint32_t number) const noexcept;

  [[nodiscard]] mailbox& at(std::uint32_t number) const noexcept { return shared_->mailboxes[number]; }
  [[nodiscard]] mailbox_contents& contents(std::uint32_t number) const noexcept { return shared_->contents[number]; }
  [[nodiscard]] std::atomic<status>& fault(unsigned device) const { return shared_->faults.at(device); }

  /// Wakes the process that has the mailbox, if it is in `await_ring`.
  void ring(const mailbox& of) const noexcept;
  [[nodiscard]] std::uint32_t rings() const noexcept { return shared_->bells[bell_]; }
  void await_ring(std::uint32_t rings_seen) const noexcept;

 private:
  struct layout {
    std::atomic<std::uint64_t> last_serial;
    std::atomic<std::uint32_t> next_number;
    std::atomic<std::uint32_t> next_bell;
    std::array<std::atomic<status>, most_devices> faults;
    std::array<std::atomic<std::uint32_t>, 256> bells;
    std::array<mailbox, most_queue_pairs> mailboxes;
    std::array<mailbox_contents, most_queue_pairs> contents;
  };
  struct unmapper {
    void operator()(layout* mapped) const noexcept;
  };

  cofab::detail::unique_fd file_;
  std::unique_ptr<layout, unmapper> shared_;
  std::uint32_t bell_;
  std::bitset<most_queue_pairs> ours_;
};

}  // namespace efa_stand_in
