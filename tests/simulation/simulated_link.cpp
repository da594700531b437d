#include "simulation/simulated_link.hpp"

#include <atomic>
#include <cstring>

#include <cofab/error.hpp>

#include "simulation/simulated_gpu.hpp"

namespace simulation {
namespace {

using detail::rma_post;

void deliver_frame(endpoint& to, const bytes& frame) {
  to.home->place_writes(&to);
  require(!to.receives.empty(), "credits were not conserved: a frame met no posted receive");
  const auto [buffer, slot] = to.receives.front();
  to.receives.pop_front();
  require(frame.size() <= buffer.size, "a frame was larger than its receive");
  to.home->use(to.nic(), buffer, &detail::usage::receive);
  std::memcpy(buffer.data, frame.data(), frame.size());
  to.report([which = slot, size = frame.size()](queue_pair_events& events) { events.on_received(which, size); }, true);
}

/// A post, cut where its spans end and at random.
struct transfer {
  struct fragment {
    local_span local;
    remote_span remote;
    std::span<std::byte> target;  // As the target resolved it when the post began.
  };

  explicit transfer(const rma_post& post) : slot(post.slot) {
    rma_post left = post;
    for (std::size_t here = 0, there = 0; here < left.local_count;) {
      require(there < left.remote_count, "a post's two sides differ in size");
      local_span& local = left.local[here];
      remote_span& remote = left.remote[there];
      std::size_t size = std::min(local.size, remote.size);
      if (size > 1 && current().one_in(3)) size = 1 + current().below(size - 1);
      parts.push_back({{behind(local.data), size, local.local_key}, {remote.address, size, remote.key}, {}});
      local.data += size;
      remote.address += size;
      here += (local.size -= size) == 0 ? 1 : 0;
      there += (remote.size -= size) == 0 ? 1 : 0;
    }
  }

  /// Where revocation needs a fence, keys are checked once, at the start, and the rest of the post goes on regardless.
  bool admit(endpoint& target, std::size_t index, bool writing) {
    const bool once = current().traits.revocation_needs_fence;
    if (once && index != 0) return true;
    for (fragment& part : std::span(parts).subspan(index, once ? parts.size() : 1)) {
      const auto memory = target.home->resolve(target.nic(), part.remote, writing);
      if (!memory) target.refuse_access();
      if (!memory) return false;
      part.target = *memory;
    }
    return true;
  }

  std::vector<fragment> parts;
  unsigned slot;
};

void write_fragment(endpoint& from, const std::shared_ptr<transfer>& post, std::size_t index) {
  const local_span& source = post->parts[index].local;
  from.home->use(from.nic(), source, nullptr);
  const bool reports = index + 1 == post->parts.size() && post->slot != rma_post::silent;
  const bool falsely = current().traits.write_needs_fence;
  if (reports && falsely) from.complete(&queue_pair_events::on_transferred, post->slot);
  from.to_peer(
      [=, data = bytes(source.data, source.data + source.size)](endpoint& target) mutable {
        if (!post->admit(target, index, true)) return;
        if (current().traits.write_needs_flush) {
          target.home->place_later(target, post->parts[index].target, std::move(data));
        } else {
          current().touch(post->parts[index].target, true);
          std::ranges::copy(data, post->parts[index].target.begin());
        }
        if (!reports || falsely) return;
        target.transmit([post](endpoint& self) {
          self.to_peer([post](endpoint& origin) { origin.complete(&queue_pair_events::on_transferred, post->slot); });
        });
      },
      source.size);
}

void reply_fragment(endpoint& target, const std::shared_ptr<transfer>& post, std::size_t index) {
  if (!current().traits.revocation_needs_fence && !post->admit(target, index, false)) return;
  const std::span<std::byte> source = post->parts[index].target;
  current().touch(source, true);
  target.to_peer(
      [=, data = bytes(source.begin(), source.end())](endpoint& origin) {
        origin.home->use(origin.nic(), post->parts[index].local, &detail::usage::read_sink);
        std::memcpy(post->parts[index].local.data, data.data(), data.size());
        if (index + 1 == post->parts.size()) origin.complete(&queue_pair_events::on_transferred, post->slot);
      },
      source.size());
}

void start_transfer(endpoint& from, const std::shared_ptr<transfer>& post, bool reading) {
  const auto each_fragment = [post](endpoint& end, auto move) {
    for (std::size_t index = 0; index < post->parts.size(); ++index)
      end.transmit([=](endpoint& self) { move(self, post, index); });
  };
  if (!reading) return each_fragment(from, &write_fragment);
  from.transmit([=](endpoint& self) {
    self.to_peer([=](endpoint& target) {
      target.home->place_writes(&target);
      if (post->admit(target, 0, false)) each_fragment(target, &reply_fragment);
    });
  });
}

void apply_atomic(endpoint& target, const detail::atomic_post& post, local_span words,
                  std::array<std::uint64_t, 2> operands) {
  target.home->place_writes(&target);
  const auto memory = target.home->resolve(target.nic(), post.target, true);
  if (!memory) return target.refuse_access();
  current().touch(*memory, true);
  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(memory->data()));
  const std::uint64_t before = word;
  word = !post.compare ? before + operands[0] : before == operands[1] ? operands[0] : before;
  target.to_peer([=](endpoint& origin) {
    origin.home->use(origin.nic(), words, &detail::usage::receive);
    std::memcpy(words.data + 16, &before, sizeof before);
    origin.complete(&queue_pair_events::on_transferred, post.slot);
  });
}

class simulated_pair final : public detail::queue_pair {
 public:
  explicit simulated_pair(std::unique_ptr<connection> over) : connection_(std::move(over)), end_(connection_->end) {}

  [[nodiscard]] std::uint32_t nic() const noexcept override { return end_->nic(); }
  [[nodiscard]] detail::socket_address local() const noexcept override { return connection_->local(); }
  [[nodiscard]] detail::socket_address peer() const noexcept override { return connection_->peer(); }
  void stay_awake() noexcept override {}

  void start(queue_pair_events& events, std::span<const std::byte> data) override { connection_->start(events, data); }
  void close() noexcept override { connection_.reset(); }
  void sever() noexcept override { end_->dead = true; }

  bool post_receive(local_span frame, unsigned slot, bool /*more*/) override {
    if (refuses()) return false;
    end_->receives.emplace_back(frame, slot);
    return true;
  }

  bool post_send(local_span frame, unsigned slot) override {
    if (refuses()) return false;
    end_->transmit([frame, slot](endpoint& self) {
      self.home->use(self.nic(), frame, nullptr);
      self.to_peer([data = bytes(frame.data, frame.data + frame.size)](endpoint& to) { deliver_frame(to, data); },
                   frame.size);
      self.complete(&queue_pair_events::on_sent, slot);
    });
    return true;
  }

  bool inject(std::span<const std::byte> frame) override {
    require(frame.size() <= current().traits.inject_size, "an injected frame was too long");
    if (refuses()) return false;
    end_->transmit([data = bytes(frame.begin(), frame.end())](endpoint& self) {
      self.to_peer([data](endpoint& to) { deliver_frame(to, data); });
    });
    return true;
  }

  bool post_rma(const rma_post& post) override {
    const detail::domain_traits& limits = current().traits;
    require(post.local_count <= limits.local_spans && post.remote_count <= limits.remote_spans,
            "a post exceeded the provider's limits");
    for (const local_span& next : std::span(post.local).first(post.local_count))
      require(!is_gpu_address(next.data) || next.size > limits.inject_size, "the CPU would copy GPU memory for a NIC");
    if (refuses()) return false;
    start_transfer(*end_, std::make_shared<transfer>(post), post.reading);
    return true;
  }

  bool post_atomic(const detail::atomic_post& post, local_span words) override {
    if (refuses()) return false;
    end_->transmit([post, words](endpoint& self) {
      std::array<std::uint64_t, 2> operands{};
      std::memcpy(operands.data(), words.data, sizeof operands);
      self.to_peer([=](endpoint& target) { apply_atomic(target, post, words, operands); });
    });
    return true;
  }

 private:
  bool refuses() { return connection_->refuses(); }

  std::unique_ptr<connection> connection_;
  std::shared_ptr<endpoint> end_;
};

}  // namespace

std::unique_ptr<detail::queue_pair> pair_over(std::unique_ptr<connection> made) {
  return std::make_unique<simulated_pair>(std::move(made));
}

}  // namespace simulation
