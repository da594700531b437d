// The baseline: what a careful programmer gets from libfabric by hand, with both ends spinning.
//
// It takes every short cut that cofab cannot. Transfers reuse one buffer, a write completes as soon as its source is
// free, and there are no credits or heartbeats. An empty message ends each round; since it is ordered behind the sends
// and writes, the server's answer proves them delivered, and only then does the clock stop.
#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include <rdma/fi_rma.h>

#include "harness.hpp"
#include "measure/scatter.hpp"
#include "raw_connection.hpp"

namespace cofab::bench {
namespace {

constexpr std::size_t page_size = 4096;
constexpr std::size_t packed_depth = 32;

/// Page-aligned and written to, as cofab's regions are in `cofab perf`.
class buffer {
 public:
  explicit buffer(std::size_t size) : storage_(size + page_size, std::byte{1}) {
    void* start = storage_.data();
    std::size_t room = storage_.size();
    bytes_ = {static_cast<std::byte*>(std::align(page_size, size, start, room)), size};
  }

  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::byte* at(std::size_t offset) const noexcept { return bytes_.data() + offset; }

 private:
  std::vector<std::byte> storage_;
  std::span<std::byte> bytes_;
};

bool packs(const arguments& given) { return given.mode == "rate" && given.batch > 1; }

std::size_t largest_send(const arguments& given) {
  return std::ranges::max(given.sizes) * (packs(given) ? given.batch : 1);
}

std::size_t memory_size(const arguments& given) {
  if (packs(given)) return largest_send(given) * packed_depth;
  return measure::scatter{given.batch, std::ranges::max(given.sizes)}.extent();
}

/// Injects what is small enough, which saves a completion.
void send(raw_connection& link, const void* bytes, std::size_t size) {
  if (size <= link.inject_size()) {
    link.post("fi_inject", [&] { return fi_inject(link.endpoint(), bytes, size, 0); });
  } else {
    link.post("fi_send", [&] { return fi_send(link.endpoint(), bytes, size, nullptr, 0, nullptr); });
  }
}

void post_receive(raw_connection& link, void* into, std::size_t room) {
  check(fi_recv(link.endpoint(), into, room, nullptr, 0, into), "fi_recv");
}

[[noreturn]] void serve(const arguments& given, const measure::announce& listening) {
  const buffer memory(memory_size(given));
  raw_connection link(given.provider, memory.bytes(), listening);

  const bool echoes = given.mode == "latency";
  const bool unpacks = packs(given);
  const std::size_t room = largest_send(given);
  for (std::size_t i = 0; i < (unpacks ? packed_depth : link.receive_queue_size()); ++i) {
    post_receive(link, memory.at(unpacks ? i * room : 0), room);
  }
  for (std::uint64_t delivered = 0;;) {
    for (const fi_cq_msg_entry& entry : link.poll()) {
      if ((entry.flags & FI_RECV) == 0) continue;
      auto* const bytes = static_cast<std::byte*>(entry.op_context);
      if (entry.len == 0) {
        send(link, &delivered, sizeof delivered);
        delivered = 0;
      } else if (unpacks) {
        // Each message's first byte is 1, so counting them means looking at each.
        for (std::size_t at = 0; at < entry.len; at += given.sizes[0])
          delivered += std::to_integer<unsigned>(bytes[at]);
      } else {
        if (echoes) send(link, bytes, entry.len);
        ++delivered;
      }
      post_receive(link, bytes, room);
    }
  }
}

class client {
 public:
  client(const arguments& given, const std::string& server)
      : given_(given), memory_(memory_size(given)), link_(given.provider, server) {}

  std::uint64_t run_round(std::size_t size, measure::meter& pace) {
    if (given_.mode == "latency") return round_trips(size, pace);
    // Always have a receive posted: its failure is how the server's death shows.
    post_receive(link_, &answer_, sizeof answer_);
    if (packs(given_)) return packed_sends(size, pace);
    return given_.mode == "rate" ? sends(size, pace) : transfers(size, pace);
  }

 private:
  std::uint64_t round_trips(std::size_t size, measure::meter& pace) {
    for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began)) {
      send(link_, memory_.at(0), size);
      post_receive(link_, memory_.at(0), size);  // After the send, so that it overlaps the flight.
      await_receive();
    }
    post_receive(link_, &answer_, sizeof answer_);
    return end_round(pace.admitted());
  }

  // Not injected on tcp, which queues injected sends without limit: there it is the completions that hold the sender
  // back.
  std::uint64_t sends(std::size_t size, measure::meter& pace) {
    if (given_.provider == "shm" && size <= link_.inject_size()) {
      while (pace.admit()) send(link_, memory_.at(0), size);
      return end_round(pace.admitted());
    }
    stream(depth_for(size), pace, [&] { return fi_send(link_.endpoint(), memory_.at(0), size, nullptr, 0, nullptr); });
    return end_round(pace.admitted());
  }

  std::uint64_t packed_sends(std::size_t size, measure::meter& pace) {
    if (given_.sizes.size() != 1) throw std::invalid_argument("packed sends take one size");
    const std::vector<std::byte> one_message(size, std::byte{1});
    const std::size_t frame_size = size * given_.batch;
    const std::size_t depth = std::min(depth_for(frame_size), packed_depth);
    stream(depth, pace, [&] {
      std::byte* const frame = memory_.at(pace.admitted() % depth * frame_size);
      for (std::size_t at = 0; at < frame_size; at += size) std::memcpy(frame + at, one_message.data(), size);
      return fi_send(link_.endpoint(), frame, frame_size, nullptr, 0, nullptr);
    });
    return end_round(pace.admitted() * given_.batch);
  }

  std::uint64_t transfers(std::size_t size, measure::meter& pace) {
    const measure::scatter layout{given_.batch, size};
    const bool writes = given_.mode == "write";
    stream(depth_for(size), pace, [&] {
      const std::size_t entry = pace.admitted() % layout.entries;
      std::byte* const here = memory_.at(layout.client_offset(entry));
      const std::size_t there = link_.memory_address() + layout.server_offset(entry);
      return writes ? fi_write(link_.endpoint(), here, size, nullptr, 0, there, raw_connection::memory_key, nullptr)
                    : fi_read(link_.endpoint(), here, size, nullptr, 0, there, raw_connection::memory_key, nullptr);
    });
    end_round(0);
    return pace.admitted();
  }

  [[nodiscard]] std::size_t depth_for(std::size_t size) const {
    return given_.depth != 0 ? given_.depth : std::clamp<std::size_t>((std::size_t{16} << 20U) / size, 2, 128);
  }

  /// Keeps `depth` operations posted, and reads the CQ, which is a system call, only when the window is full.
  void stream(std::size_t depth, measure::meter& pace, auto post) {
    std::size_t in_flight = 0;
    while (pace.admit()) {
      link_.post("posting", post);
      for (++in_flight; in_flight == depth;) in_flight -= link_.poll().size();
    }
    while (in_flight != 0) in_flight -= link_.poll().size();
  }

  void await_receive() {
    const auto is_receive = [](const fi_cq_msg_entry& entry) { return (entry.flags & FI_RECV) != 0; };
    while (std::ranges::none_of(link_.poll(), is_receive)) {
    }
  }

  std::uint64_t end_round(std::uint64_t messages_sent) {
    send(link_, &answer_, 0);
    await_receive();
    if (answer_ != messages_sent) throw std::runtime_error("the server's count of messages differs from the client's");
    return answer_;
  }

  const arguments& given_;
  buffer memory_;
  std::uint64_t answer_ = 0;
  raw_connection link_;
};

std::vector<figures> run(const arguments& given) {
  std::optional<client> tester;  // Outlives the server, which would take its leaving for a failure.
  measure::local_server server([&given](const measure::announce& listening) { serve(given, listening); });
  tester.emplace(given, server.address());
  std::vector<figures> results;
  results.reserve(given.sizes.size());
  for (const std::size_t size : given.sizes) {
    results.push_back(
        measure_round(given.duration, size, [&](measure::meter& pace) { return tester->run_round(size, pace); }));
  }
  server.stop();
  return results;
}

}  // namespace
}  // namespace cofab::bench

int main(int argc, char** argv) {
  return cofab::bench::run_program(argc, argv, "Hand-written libfabric on loopback",
                                   {"latency", "rate", "write", "read"}, cofab::bench::run);
}
