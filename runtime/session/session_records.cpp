// What a session does with each record from its peer. Anything wrong throws a violation, which ends that session only.
#include "session/session_core.hpp"

namespace cofab::detail {
namespace {

using protocol::violation;

// Far more than a peer can be owed while it keeps to its windows and returns credits.
constexpr std::size_t longest_backlog = std::size_t{256} << 10U;

template <class Record, class... Any>
constexpr bool is_one_of = (std::same_as<Record, Any> || ...);

}  // namespace

template <class Record>
void session_core::on_record(const Record& record, std::uint8_t on_lane) {
  using namespace protocol;
  if (heard_hello_ == std::same_as<Record, hello>)
    throw violation("its hello is not its first record, or not its only one");

  if constexpr (is_one_of<Record, whole, announce, offer, piece, landed, withdraw>) {
    // Its answer to our close may cut short a message, and nothing of that is still to come.
    if (peer_finished()) throw violation("it sent a message after closing");
    if constexpr (std::same_as<Record, whole>) packing_.message_arrived();
    lane(on_lane).in.on_record(record);
  } else if constexpr (is_one_of<Record, grant, decline, window>) {
    lane(on_lane).out.on_record(record);
  } else if constexpr (std::same_as<Record, fence>) {
    fence_to_answer_ = record.number;
  } else if constexpr (std::same_as<Record, protocol::fenced>) {
    if (record.number > fences_sent_ || record.number <= fences_answered_)
      throw violation("it answered a fence out of turn");
    fences_answered_ = record.number;
    transfers_.on_fenced(record.number);
  } else if constexpr (std::same_as<Record, atomic_request>) {
    if (record.kind > 1) throw violation("it asked for an atomic of an unknown kind");
    send_control(runtime_->apply(record));
  } else if constexpr (std::same_as<Record, atomic_result>) {
    atomics_.on_record(record);
  } else if constexpr (std::same_as<Record, closing>) {
    on_closing(record);
  } else {
    on_hello(record);
  }
}

void session_core::handle_frame(unsigned slot, std::size_t size) {
  protocol::parse_records(channel().on_received(slot, size),
                          [this](const auto& record, std::uint8_t on_lane) { on_record(record, on_lane); });
  if (channel().backlog() > longest_backlog) throw violation("it asks for answers and gives no credits for them");
}

void session_core::on_hello(const protocol::hello& record) {
  protocol::check(record);
  heard_hello_ = true;
  peer_ = record;
  channel().learn(record);
  max_message_size_ = std::min<std::size_t>(max_message_size_, record.max_message_size);
}

void session_core::on_closing(const protocol::closing& record) {
  farewell_.heard(record.number);
  note_progress();
  if (record.number != 1) return;
  each_lane([this](const message_lane& next) {
    if (!closing_ && next.in.expects_more()) throw violation("it closed with a message unfinished");
  });
  if (!refusal_) {
    refusal_ = end_of_session();
    reason_ = "the peer closed the session";
  }
  each_lane([](message_lane& next) {
    next.out.fail(end_of_session());
    next.in.finish(end_of_session());
  });
  transfers_.halt(end_of_session());
  atomics_.halt(end_of_session());
}

}  // namespace cofab::detail
