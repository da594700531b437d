#include "mesh/forwarding.hpp"

#include "mesh/wire.hpp"

namespace cofab::detail {
namespace {

constexpr std::size_t most_pieces = 16;
constexpr std::size_t most_entries = 1024;  // Of one piece.

}  // namespace

struct forwarding::piece_handler {
  using cancellation_slot_type = asio::cancellation_slot;

  [[nodiscard]] cancellation_slot_type get_cancellation_slot() const noexcept { return written->stop.slot(); }
  void operator()(std::error_code result) const {
    if (written->of) written->of->on_piece_ended(*written, result);
  }

  std::shared_ptr<piece> written;
};

forwarding::forwarding(session lane, const byte_run& memory, std::uint64_t epoch, std::size_t piece_size,
                       std::function<void()> on_written)
    : lane_(std::move(lane)),
      memory_(memory),
      epoch_(epoch),
      piece_size_(piece_size),
      on_written_(std::move(on_written)) {}

void forwarding::on_place(const remote_region& offered) {
  if (offered.size() == 0 || offered.size() > memory_.size() - offered_ || places_.size() == mesh_wire::max_open_places)
    throw protocol::violation("it offered a place that the broadcast has no use for");
  offered_ += offered.size();
  places_.push_back(offered);
}

void forwarding::send(std::size_t available) {
  const std::size_t end = std::min(available, offered_);
  while (sent_ < end && pieces_.size() < most_pieces && !failure_) start_piece(std::min(end, sent_ + piece_size_));
}

void forwarding::start_piece(std::size_t end) {
  const std::size_t offset = sent_;
  std::vector<transfer> batch;
  while (sent_ < end && batch.size() < most_entries) {
    remote_region& place = places_.front();
    const std::size_t size =
        batch.emplace_back(memory_.part_at(sent_, std::min(end - sent_, place.size())), place).local.size();
    sent_ += size;
    place = place.slice(size, place.size() - size);
    if (place.size() == 0) places_.pop_front();
  }
  const std::shared_ptr<piece>& started = pieces_.emplace_back(std::make_shared<piece>());
  started->of = this;
  lane_.async_write_and_notify(std::move(batch), mesh_wire::encode(mesh_wire::landed{epoch_, offset, sent_ - offset}),
                               piece_handler{started});
}

void forwarding::on_piece_ended(const piece& ended, std::error_code result) {
  std::erase_if(pieces_, [&ended](const auto& next) { return next.get() == &ended; });
  failure_ = result;
  if (result) withdraw();
  const std::function<void()> then = on_written_;
  then();
}

// The newest first, so that none takes the place of one that has gone.
void forwarding::withdraw() noexcept {
  for (; !pieces_.empty(); pieces_.pop_back()) {
    pieces_.back()->of = nullptr;
    pieces_.back()->stop.emit(static_cast<asio::cancellation_type>(cancellation::overdue));
  }
}

}  // namespace cofab::detail
