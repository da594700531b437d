// `write`, `read` and `atomic`. An empty message ends the round.
//
// To verify, the client sends the server a note for each operation: after a write the server checks its own memory, and
// before a read it fills it anew. Reading a write back instead would hide a fault that both directions share.
#include <atomic>
#include <stdexcept>

#include "cli/any_memory.hpp"
#include "cli/perf/test_end.hpp"
#include "cli/perf/tests.hpp"

namespace cofab::cli::perf {
namespace {

enum class direction : std::uint8_t { write, read };

struct note {
  std::uint64_t buffer;
  std::uint64_t number;
};

/// One end's memory: `plan::buffers` times the entries of one operation.
class buffer_set {
 public:
  using placement = std::size_t (measure::scatter::*)(std::size_t) const noexcept;

  buffer_set(const setting& given, access rights, placement place)
      : layout_(given.wanted.layout()),
        place_(place),
        whole_(allocate_in(given.fabric, given.wanted.gpu, layout_.extent() * given.wanted.buffers(), rights)) {
    // Untouched pages would all be the kernel's one page of zeroes, which is always in the cache.
    fill_region(whole_, 0);
  }

  [[nodiscard]] const region& whole() const noexcept { return whole_; }

  [[nodiscard]] region entry(std::size_t buffer, std::size_t index) const {
    return whole_.slice((buffer * layout_.extent()) + (layout_.*place_)(index), layout_.entry_size);
  }

  void fill(note which) const {
    for (std::size_t i = 0; i < layout_.entries; ++i) fill_region(entry(which.buffer, i), seed(which, i));
  }

  [[nodiscard]] std::uint64_t count_corrupt(note which) const {
    std::uint64_t corrupt = 0;
    for (std::size_t i = 0; i < layout_.entries; ++i) {
      if (!region_holds(entry(which.buffer, i), seed(which, i))) ++corrupt;
    }
    return corrupt;
  }

 private:
  [[nodiscard]] std::uint64_t seed(note which, std::size_t index) const noexcept {
    return (which.number * layout_.entries) + index;
  }

  measure::scatter layout_;
  placement place_;
  region whole_;
};

class transfer_client final : public client_end {
 public:
  transfer_client(const setting& given, direction way)
      : client_end(given), way_(way), memory_(given, access::local, &measure::scatter::client_offset) {
    const measure::scatter layout = wanted().layout();
    batches_.resize(wanted().buffers());
    for (std::size_t buffer = 0; buffer < batches_.size(); ++buffer) {
      const remote_region there = given.target.slice(buffer * layout.extent(), layout.extent());
      for (std::size_t i = 0; i < layout.entries; ++i) {
        batches_[buffer].emplace_back(memory_.entry(buffer, i),
                                      there.slice(layout.server_offset(i), layout.entry_size));
      }
    }
  }

  asio::awaitable<tally> run_round(measure::meter& pace) override {
    corrupt_ = 0;
    const auto worker = [&](auto token, std::size_t index) { return move_all(token, index, pace); };
    co_await run_workers(worker);
    co_await peer().async_send(std::string_view());
    co_return tally{.corrupt = corrupt_};
  }

 private:
  template <class Token>
  coroutine<Token> move_all(Token token, std::size_t worker, measure::meter& pace) {
    const bool verify = wanted().verify;
    const bool writes = way_ == direction::write;
    const std::vector<transfer>& batch = batches_[verify ? worker : 0];
    const std::uint64_t timed_every = wanted().timed_every();
    for (std::uint64_t count = 0; pace.admit(); ++count) {
      const note current{.buffer = worker, .number = ++last_number_};
      if (verify) {
        if (writes) memory_.fill(current);
        if (!writes) co_await tell_server(token, current);
      }
      const bool timed = (count & (timed_every - 1)) == 0;
      const auto began = timed ? measure::clock::now() : measure::clock::time_point();
      if (wanted().batch != 0) {
        auto moving = writes ? peer().async_write_batch(batch, token) : peer().async_read_batch(batch, token);
        co_await std::move(moving);
      } else if (writes) {
        co_await peer().async_write(batch.front().local, batch.front().remote, token);
      } else {
        co_await peer().async_read(batch.front().remote, batch.front().local, token);
      }
      if (timed) pace.lap(began);
      if (verify && writes) co_await tell_server(token, current);
      if (verify && !writes) corrupt_ += memory_.count_corrupt(current);
    }
  }

  // Sends succeed in order, so the receives start in order too and each worker gets the answer to its own note.
  template <class Token>
  coroutine<Token> tell_server(Token token, note current) {
    co_await peer().async_send(asio::buffer(&current, sizeof current), token);
    co_await peer().async_receive(token);
  }

  direction way_;
  buffer_set memory_;
  std::vector<std::vector<transfer>> batches_;
  std::uint64_t last_number_ = 0;  // Never reset, so that what the warm-up left cannot pass.
  std::uint64_t corrupt_ = 0;
};

class transfer_server final : public server_end {
 public:
  transfer_server(const setting& given, direction way)
      : server_end(given),
        way_(way),
        memory_(given, way == direction::write ? access::remote_write : access::remote_read,
                &measure::scatter::server_offset) {}

  [[nodiscard]] remote_region exposed() const override { return memory_.whole().remote(); }

  asio::awaitable<tally> run_round() override {
    tally seen;
    for (;;) {
      const message arrived = co_await peer().async_receive();
      if (arrived.size() == 0) co_return seen;
      if (way_ == direction::write) {
        seen.corrupt += memory_.count_corrupt(read_note(arrived));
      } else {
        memory_.fill(read_note(arrived));
      }
      co_await peer().async_send(std::string_view());
    }
  }

 private:
  [[nodiscard]] note read_note(const message& arrived) const {
    note found{};
    if (arrived.size() != sizeof found) throw std::invalid_argument("the client sent a note of the wrong size");
    std::memcpy(&found, arrived.bytes().data(), sizeof found);
    if (found.buffer >= wanted().buffers()) throw std::invalid_argument("the client named a buffer it does not have");
    return found;
  }

  direction way_;
  buffer_set memory_;
};

class atomic_client final : public client_end {
 public:
  explicit atomic_client(const setting& given) : client_end(given), word_(given.target) {}

  asio::awaitable<tally> run_round(measure::meter& pace) override {
    imbalance_ = 0;
    const auto worker = [&](auto token, std::size_t /*index*/) { return add_all(token, pace); };
    co_await run_workers(worker);
    co_await peer().async_send(std::string_view());
    co_return tally{.corrupt = imbalance_ == 0 ? 0U : 1U};
  }

 private:
  // n additions must fetch each of 0 to n - 1 once, in any order: then their hashes cancel those of the counts.
  template <class Token>
  coroutine<Token> add_all(Token token, measure::meter& pace) {
    for (auto began = measure::clock::now(); pace.admit(); began = pace.lap(began)) {
      const std::uint64_t count = pace.admitted() - 1;
      const std::uint64_t before = co_await peer().async_fetch_add(word_, 1, token);
      if (wanted().verify) imbalance_ += pattern_word(before, 0) - pattern_word(count, 0);
    }
  }

  remote_region word_;
  std::uint64_t imbalance_ = 0;
};

class atomic_server final : public server_end {
 public:
  explicit atomic_server(const setting& given)
      : server_end(given), word_(given.fabric.allocate(sizeof(std::uint64_t), access::remote_read_write)) {}

  [[nodiscard]] remote_region exposed() const override { return word_.remote(); }

  asio::awaitable<tally> run_round() override {
    co_await peer().async_receive();
    const std::atomic_ref sum(*reinterpret_cast<std::uint64_t*>(word_.bytes().data()));
    co_return tally{.delivered = sum.exchange(0)};
  }

 private:
  region word_;
};

}  // namespace

std::unique_ptr<client_end> make_write_client(const setting& given) {
  return std::make_unique<transfer_client>(given, direction::write);
}
std::unique_ptr<server_end> make_write_server(const setting& given) {
  return std::make_unique<transfer_server>(given, direction::write);
}
std::unique_ptr<client_end> make_read_client(const setting& given) {
  return std::make_unique<transfer_client>(given, direction::read);
}
std::unique_ptr<server_end> make_read_server(const setting& given) {
  return std::make_unique<transfer_server>(given, direction::read);
}
std::unique_ptr<client_end> make_atomic_client(const setting& given) { return std::make_unique<atomic_client>(given); }
std::unique_ptr<server_end> make_atomic_server(const setting& given) { return std::make_unique<atomic_server>(given); }

}  // namespace cofab::cli::perf
