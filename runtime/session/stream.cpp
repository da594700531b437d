// A stream's bytes travel as messages that need no grant, and an empty one is its end.
#include <cofab/stream.hpp>

#include "loop/inner_handler.hpp"
#include "session/rpc_support.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"

namespace cofab {
namespace detail {
namespace {

class stream_state final : public counted {
 public:
  explicit stream_state(const session& over)
      : counted(internals::core(over).checked("session").owner()),
        peer(over),
        largest_write_(std::min<std::size_t>(over == over.lane(0) ? main_window / 8 : side_window / 4,
                                             message_limit(internals::core(over)))) {}

  void read(stream_operation& op) {
    if (reading_) return complete(owner(), op, asio_code(asio::error::in_progress));
    if (op.buffers.count == 0) return complete(owner(), op, {});
    if (std::ranges::any_of(std::span(op.buffers.parts).first(op.buffers.count), is_on_gpu))
      return complete(owner(), op, errc::bytes_on_gpu);
    reading_ = true;
    if (ended_ || !unread_.empty()) return read_what_is_here(op);
    op.cancel = forward;
    peer.async_receive(
        inner_handler(op, op.inner.slot(), [this](stream_operation& waiting, std::error_code result, message next) {
          reading_ = false;
          if (!result) {
            current_ = std::move(next);
            unread_ = current_.bytes();
            ended_ = unread_.empty();
          }
          finish(waiting, result ? result : deliver(waiting));
        }));
  }

  void write(stream_operation& op) {
    if (shut_down_) return complete(owner(), op, asio_code(asio::error::broken_pipe));
    if (op.buffers.count == 0) return complete(owner(), op, {});
    gather_send_operation::part_list parts;
    for (std::size_t index = 0; index < op.buffers.count && op.value < largest_write_; ++index) {
      const std::span<const std::byte> part = op.buffers.parts[index];
      op.value += parts.emplace_back(part.first(std::min(part.size(), largest_write_ - op.value))).size();
    }
    op.cancel = forward;
    inner_handler sent(op, op.inner.slot(), [](stream_operation& waiting, std::error_code result) {
      if (result) waiting.value = 0;
      finish(waiting, result == end_of_session() ? std::error_code(asio_code(asio::error::broken_pipe)) : result);
    });
    initiate<gather_send_operation, decltype(sent)>(owner(), sent, internals::core(peer), internals::lane(peer),
                                                    std::move(parts));
  }

  void shutdown_send() {
    if (!std::exchange(shut_down_, true)) peer.async_send(std::string_view(), [](std::error_code) {});
  }

  const session peer;

 private:
  void on_last_handle() noexcept override { delete this; }

  void read_what_is_here(stream_operation& op) noexcept {
    op.cancel = [](operation& base, cancellation /*type*/) {
      auto& self = static_cast<stream_operation&>(base).stream.as<stream_state>();
      self.reading_ = false;
      complete(self.owner(), base, cancelled());
    };
    complete_unclaimed(owner(), op, [](operation& base) noexcept {
      auto& reading = static_cast<stream_operation&>(base);
      auto& self = reading.stream.as<stream_state>();
      self.reading_ = false;
      reading.result = self.deliver(reading);
    });
  }

  // An abandoned operation's own handler is dropped; the inner one must still run, to leave the stream usable.
  static void forward(operation& base, cancellation type) {
    static_cast<stream_operation&>(base).inner.emit(
        static_cast<asio::cancellation_type>(is_final(type) ? cancellation::overdue : type));
  }

  static void finish(stream_operation& op, std::error_code result) {
    op.result = result;
    op.cancel = nullptr;
    op.finish(op, true);
  }

  std::error_code deliver(stream_operation& op) noexcept {
    if (op.in_slot && op.in_slot->abandoned()) return cancelled();  // Its buffers are gone.
    for (const std::span<const std::byte> part : std::span(op.buffers.parts).first(op.buffers.count)) {
      const std::size_t size = std::min(part.size(), unread_.size());
      protocol::writer(const_cast<std::byte*>(part.data())).put_bytes(unread_.first(size));
      unread_ = unread_.subspan(size);
      op.value += size;
    }
    if (unread_.empty()) current_ = {};
    return ended_ ? end_of_session() : std::error_code();
  }

  std::size_t largest_write_;
  message current_;
  std::span<const std::byte> unread_;
  bool reading_ = false;
  bool ended_ = false;
  bool shut_down_ = false;
};

stream_state& stream_of(const handle& stream) { return static_cast<stream_state&>(stream.checked("stream")); }

}  // namespace

void stream_operation::start() noexcept {
  reads ? stream.as<stream_state>().read(*this) : stream.as<stream_state>().write(*this);
}

}  // namespace detail

stream::stream(const session& over) : core_(new detail::stream_state(over)) {}
void stream::shutdown_send() const { detail::stream_of(core_).shutdown_send(); }
session stream::peer() const { return detail::stream_of(core_).peer; }

}  // namespace cofab
