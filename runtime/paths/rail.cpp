#include "paths/rail.hpp"

#include "support/marks.hpp"

namespace cofab::detail {

rail::rail(path_host& host, origin from)
    : epoch(from.which.epoch),
      proves_path(from.which.purpose == protocol::attachment::use::proving_rail),
      route(from.route),
      nics{from.over->nic()},
      life(from.side, proves_path),
      link_(std::move(from.over)),
      session_(host) {
  assert(from.which.purpose != protocol::attachment::use::frames);
  link_->report_to(*this, host.stats);
  ++route.rails;
}

void rail::sever() noexcept {
  if (!std::exchange(severed_, true)) link_->sever();
  session_.wake();
}

// A path with a wrong MTU takes a handshake and loses every full packet. So on a path that has failed, each end sends
// more than a jumbo frame's worth ahead of its first record, and the rail opens only once both have been heard.
bool rail::send_proof() {
  if (!owes_proof_) return true;
  static constexpr std::array<std::byte, 1000> zeros{};
  const protocol::padding record{zeros};
  const std::size_t count = std::min<std::size_t>(10, session_.frames.capacity() / protocol::encoded_size(record));
  std::vector<std::byte> records(count * protocol::encoded_size(record));
  for (std::size_t at = 0; at < records.size(); at += protocol::encoded_size(record))
    protocol::encode(record, 0, &records[at]);
  owes_proof_ = count != 0 && !link_->send_records(records);
  return !owes_proof_;
}

void rail::tick() {
  if (life.announced()) link_->tick();  // Until then the dialler may have no receive for a heartbeat.
}

unsigned rail::count_quiet_check() noexcept {
  const std::uint64_t progress = life.steps() + chunks_completed();
  const bool moved = std::exchange(progress_at_check_, progress) != progress;
  // A link reports only when it has room. So a transfer that it keeps refusing must try again, to show that it waits.
  if (refusing) session_.wake();
  const bool waits = busy() || std::exchange(refusing, false) || !is_open();
  return quiet_checks_ = waits && !moved ? quiet_checks_ + 1 : 0;
}

void rail::on_broken(std::error_code code, std::string_view reason) {
  if (code == errc::protocol_violation) return session_.fail(code);
  if (severed_) return;
  if (!is_open()) mark<"a rail breaks before it is open">();
  life.broke();
  why_broken = reason;
  session_.wake();
}

}  // namespace cofab::detail
