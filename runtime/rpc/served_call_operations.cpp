// What a handler does through its `rpc::call`: reads and writes of what was lent, and items.
#include "loop/inner_handler.hpp"
#include "memory/gpu_region.hpp"
#include "rpc/connection.hpp"
#include "rpc/outcomes.hpp"
#include "support/log.hpp"

namespace cofab::rpc {
namespace detail {
namespace {

// A batch is checked and sliced in portions, so that a long one does not hold up the loop.
constexpr std::size_t portion_entries = 1024;
// A view up to this size is copied, so that it can go without an operation.
constexpr std::size_t largest_copied_view = 2048;

void stop_moving(loan_operation& op, cancellation type = cancellation::terminal) {
  op.stopped = true;
  op.portion.emit(static_cast<asio::cancellation_type>(type));
}

std::size_t size_of(const yield_operation& op) noexcept { return bytes_of(op.message).size() + op.view.size(); }

served_call& state_of(const handle& call) { return static_cast<served_call&>(call.checked("rpc::call")); }

}  // namespace

std::error_code served_call::check(const transfer& entry) const noexcept {
  if (!entry.local) return errc::null_handle;
  if (entry.piece >= pieces().size()) return errc::out_of_range;
  const std::size_t size = pieces()[entry.piece].size();
  if (entry.offset > size || entry.local.size() > size - entry.offset) return errc::out_of_range;
  return {};
}

void served_call::submit(loan_operation& op) {
  if (stopped_ != stop::none || stage_ != stage::running) return complete(owner(), op, cancelled());
  for (const transfer& entry : op.entries) {
    if (const std::error_code refusal = check(entry)) return complete(owner(), op, refusal);
  }
  op.cancel = [](operation& base, cancellation type) {
    // An abandoned portion's handler would be dropped, and the call must hear of its end.
    stop_moving(static_cast<loan_operation&>(base), is_final(type) ? cancellation::overdue : cancellation::terminal);
  };
  moving_.push_back(op);
  move_portion(op);
}

std::vector<cofab::transfer> served_call::next_portion(loan_operation& op) const {
  std::vector<cofab::transfer> portion;
  portion.reserve(std::min(op.entries.size() - op.next_entry, portion_entries));
  while (op.next_entry < op.entries.size() && portion.size() < portion_entries) {
    const transfer& entry = op.entries[op.next_entry++];
    portion.emplace_back(entry.local, pieces()[entry.piece].slice(entry.offset, entry.local.size()));
  }
  return portion;
}

void served_call::move_portion(loan_operation& op) {
  inner_handler then(op, op.portion.slot(),
                     [this](loan_operation& moved, std::error_code result) { on_portion_moved(moved, result); });
  initiate<loan_transfer, decltype(then)>(owner(), then, from_.link().core(), op.way, next_portion(op), id());
}

void served_call::on_portion_moved(loan_operation& op, std::error_code result) {
  if (!result && op.next_entry != op.entries.size()) {
    if (!op.stopped) return move_portion(op);
    result = cancelled();
  }
  complete(owner(), op, result);
  settle();
}

void served_call::stop_operations() {
  for (loan_operation& op : moving_) stop_moving(op);
  while (!items_.empty() && !(sending_ && &items_.front() == &items_.back())) end_item(items_.back(), cancelled());
  if (sending_) sending_->withdraw(cancellation::terminal);
}

void served_call::check_item(const description& item) const {
  if (stopped_ != stop::none || stage_ != stage::running) return;
  const std::string& name = method_->stats.name;
  const signature& types = method_->handler->types;
  if (!is_stream()) throw status(errc::invalid_argument, fmt::format("{} yields items, so open it as a stream", name));
  if (types.item && types.item->hash != item.hash)
    throw status(errc::invalid_argument,
                 fmt::format("{} yields {}, and is declared as {}", name, item.text, text_of(types)));
  if (parsed_.types.item != 0 && !item.raw && parsed_.types.item != item.hash)
    throw status(errc::invalid_encoding,
                 fmt::format("{} yields {}, and its caller reads another type", name, item.text));
}

void served_call::submit(yield_operation& op) {
  if (stopped_ != stop::none || stage_ != stage::running) return complete(owner(), op, cancelled());
  if (is_on_gpu(op.view)) return complete(owner(), op, errc::bytes_on_gpu);
  if (size_of(op) > std::min(message_limit(from_.link().core()), server().shares().max_memory())) {
    refused_item_size_ = size_of(op);
    return complete(owner(), op, errc::message_too_large);
  }
  if (op.view.size() <= largest_copied_view) op.message.append(std::exchange(op.view, {}));
  wire::address(op.message, id());
  op.cancel = [](operation& base, cancellation type) {
    auto& self = static_cast<yield_operation&>(base);
    auto& call = self.call.as<served_call>();
    if (call.sending_ && &self == &call.items_.front()) return call.sending_->withdraw(type);
    call.end_item(self, cancelled());
    call.settle();
  };
  items_.push_back(op);
  item_bytes_ += size_of(op);
  measure(size_of(op));
  revise();
  send_items();
}

void served_call::grant_items(std::size_t bytes) {
  if (!is_stream() || stage_ < stage::running || item_room_ > static_cast<std::int64_t>(2 * wire::item_window))
    protocol::refuse("it made room for items that were never sent");
  if (stage_ == stage::over) return;
  const handle keep_alive(this);
  item_room_ += static_cast<std::int64_t>(bytes);
  send_items();
  settle();
}

// One at a time, as the router's order of reading needs.
void served_call::send_items() {
  router& link = from_.link();
  while (!items_.empty() && !sending_ && item_room_ > 0) {
    yield_operation& op = items_.front();
    if (op.view.empty() && link.try_send(wire::main_lane, bytes_of(op.message))) {
      end_item(op, {});
      continue;
    }
    const unsigned lane = size_of(op) > wire::largest_small ? wire::side_lane : wire::main_lane;
    sending_ = &link.send(lane, bytes_of(op.message), op.view, [this, kept = handle(this)](const parcel& sent) {
      sending_ = nullptr;
      end_item(items_.front(), sent.result);
      send_items();
      settle();
    });
  }
}

void served_call::end_item(yield_operation& op, std::error_code result) {
  if (!result) item_room_ -= static_cast<std::int64_t>(wire::item_cost(size_of(op)));
  item_bytes_ -= size_of(op);
  complete(owner(), op, result);
  const std::size_t before = charged_;
  revise();
  if (charged_ < before) from_.on_room_freed();
}

output begin_item(const handle& call, const description& item) {
  state_of(call).check_item(item);
  return wire::begin_item();
}

void loan_operation::start() noexcept { call.as<served_call>().submit(*this); }
void yield_operation::start() noexcept { call.as<served_call>().submit(*this); }

}  // namespace detail

session call::peer() const { return detail::state_of(state_).peer(); }

std::optional<std::chrono::steady_clock::time_point> call::deadline() const {
  return detail::state_of(state_).deadline();
}

const metadata& call::metadata() const { return detail::state_of(state_).metadata(); }

std::shared_ptr<detail::server_core> call::server() const { return detail::state_of(state_).from().shared_server(); }

bool call::draining() const {
  const detail::connection& from = detail::state_of(state_).from();
  return !from.has_server() || from.server().draining();
}

call_options call::onward() const {
  call_options next(metadata());
  next.deadline = deadline();
  return next;
}

std::size_t call::pieces() const { return detail::state_of(state_).pieces().size(); }

std::size_t call::piece_size(std::size_t piece) const {
  const std::vector<remote_region>& lent = detail::state_of(state_).pieces();
  if (piece >= lent.size()) {
    detail::raise(errc::out_of_range, "there is no lent piece {}: the caller lent {}", piece, lent.size());
  }
  return lent[piece].size();
}

}  // namespace cofab::rpc
