// What a session does with each record from its peer. Anything wrong throws a violation, which ends that session only.
#include "session/session_core.hpp"

namespace cofab::detail {
namespace {

using protocol::refuse;

// Far more than a peer can be owed while it keeps to its windows and takes our frames.
constexpr std::size_t longest_backlog = std::size_t{256} << 10U;

template <class Record, class... Any>
constexpr bool is_one_of = (std::same_as<Record, Any> || ...);

}  // namespace

template <class Record>
[[gnu::always_inline]] inline void session_core::on_record(const Record& record, std::uint8_t on_lane) {
  using namespace protocol;
  life_.expect(std::same_as<Record, hello>            ? state::greeting
               : std::same_as<Record, protocol::move> ? state::moving
                                                      : state::open);

  if constexpr (is_one_of<Record, whole, announce, offer, piece, part_landed, landed, withdraw>) {
    // No record of a message may follow the first stage of the peer's close, even if that left one unfinished.
    if (life_.peer_finished()) refuse("it sent a message after closing");
    if constexpr (std::same_as<Record, whole>) {
      context_.frames.note_arrival();
      if (!lane(on_lane).in.on_record(record)) return;
    } else {
      lane(on_lane).in.on_record(record);
    }
    lanes_with_arrivals_ |= 1U << on_lane;
  } else if constexpr (is_one_of<Record, grant, early_grant, grant_key, decline, window>) {
    lane(on_lane).out.on_record(record);
    if (std::same_as<Record, decline> && life_.peer_declined()) set_reason("the peer closed the session");
  } else if constexpr (is_one_of<Record, write_bytes, read_bytes, atomic_request, borrow>) {
    access_server_.on_record(record);
  } else if constexpr (is_one_of<Record, written, read_reply, atomic_result, write_refused, read_refused>) {
    access_client_.on_record(record);
  } else if constexpr (is_one_of<Record, portion_ask, portion_end>) {
    portions().on_record(record);
  } else if constexpr (is_one_of<Record, portion_lent, portion_answer>) {
    access_.for_gpus().on_record(record);
  } else if constexpr (is_one_of<Record, rail_open, rail_closed, rail_fenced, rails_wanted, rail_port>) {
    if (!rails().allowed()) refuse("it spoke of rails, which the session does not take");
    rails().on_record(record);
  } else if constexpr (std::same_as<Record, cut_short>) {
    if (lane(on_lane).in.expects_more() && !life_.is(state::closing))
      refuse("it ended a lane with a message unfinished");
    lane(on_lane).in.finish(errc::peer_lost);
    peer_cut_short_ = true;
  } else if constexpr (std::same_as<Record, stalled>) {
    on_stalled(on_lane);
  } else if constexpr (std::same_as<Record, protocol::recall>) {
    transfers_.on_record(record);
  } else if constexpr (std::same_as<Record, closing>) {
    on_closing(record);
  } else if constexpr (std::same_as<Record, protocol::move>) {
    on_move(record);
  } else {
    on_hello(record);
  }
}

void session_core::on_frame(std::span<const std::byte> records) {
  silence_.feed();
  if (records.empty()) return;
  guarded([&]() __attribute__((always_inline)) {
    const std::size_t backlog_before = context_.frames.backlog();
    protocol::parse_records(protocol::reader(records),
                            [this](const auto& record, std::uint8_t on_lane) { on_record(record, on_lane); });
    for (unsigned left = std::exchange(lanes_with_arrivals_, 0); left != 0; left &= left - 1)
      lanes_[static_cast<unsigned>(std::countr_zero(left))]->in.deliver();
    if (opening_) finish_opening();
    if (context_.frames.backlog() != 0) check_backlog(backlog_before);
    if (life_.is(state::open)) return;
    life_.may_disconnect() ? end({}, {}) : context_.wake();
  });
}

// Our own records may be as many as we have loans, so only what its frames have added is the peer's doing.
void session_core::check_backlog(std::size_t before_frame) {
  const std::size_t now = context_.frames.backlog();
  owed_in_backlog_ = std::min(owed_in_backlog_, before_frame) + now - std::min(now, before_frame);
  if (owed_in_backlog_ > longest_backlog) refuse("it asks for answers and gives no credits for them");
}

void session_core::on_stalled(std::uint8_t on_lane) {
  bool mutual = false;
  each_lane([&](const message_lane& next) { mutual = mutual || next.stalls.waits_for_reader(); });
  if (lane(on_lane).stalls.relieve(mutual)) return;
  each_lane([](message_lane& next) {
    if (next.stalls.stalled()) next.out.withdraw_all(errc::deadlock);
  });
}

void session_core::on_closing(const protocol::closing& record) {
  if (life_.heard_stage(record.number))
    set_reason(peer_cut_short_ ? "the peer's program ended before all its sends had completed"
                               : "the peer closed the session");
  context_.note_progress();
  if (record.number != 1) return;
  each_lane([this](message_lane& next) {
    if (!life_.is(state::closing) && next.in.expects_more()) refuse("it closed with a message unfinished");
    next.out.fail(end_of_session());
    next.in.finish(end_of_session());
  });
  if (gpu_transfers* const ours = access_.for_gpus_if_any()) ours->halt(end_of_session());
  transfers_.halt(end_of_session());
  access_client_.halt(end_of_session());
}

}  // namespace cofab::detail
