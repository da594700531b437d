#include "link/frame_writer.hpp"

namespace cofab::detail {

void frame_writer::attach(frame_link* over) noexcept {
  link_ = over;
  cursor_ = limit_ = nullptr;
  backlog_.clear();
}

bool frame_writer::write_backlog(std::size_t wanted) {
  while (!backlog_.empty()) {
    if (!reopen(protocol::first_record_size(backlog_))) return false;
    const std::size_t taken = protocol::whole_records(backlog_, room());
    cursor_ = std::copy_n(backlog_.begin(), taken, cursor_);
    backlog_.erase(backlog_.begin(), backlog_.begin() + static_cast<std::ptrdiff_t>(taken));
  }
  return room() >= wanted || reopen(wanted);
}

}  // namespace cofab::detail
