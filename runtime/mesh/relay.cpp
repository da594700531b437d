#include "mesh/relay.hpp"

#include "mesh/broadcast_tree.hpp"
#include "session/runtime_core.hpp"
#include "support/log.hpp"

namespace cofab::detail {

relay::relay(mesh_host& host, const broadcast_part& part, std::uint64_t epoch, std::function<void()> on_change)
    : host_(host), part_(part), epoch_(epoch), on_change_(std::move(on_change)), patience_(host.home().owner(), *this) {
  const broadcast_tree tree(part.members, part.root, part.memory.size());
  parent_ = tree.parent_of(part.rank);
  if (parent_) incoming_.emplace(host.home(), part.memory, on_change_);
  for (const unsigned child : tree.children_of(part.rank))
    children_.try_emplace(child, host.lane_to(child), part.memory, epoch, tree.piece_size(), on_change_);
}

void relay::on_place(unsigned rank, const remote_region& offered) {
  const auto child = children_.find(rank);
  if (child == children_.end()) throw protocol::violation("it asked the wrong member for a broadcast");
  child->second.on_place(offered);
}

void relay::on_landed(unsigned rank, std::size_t offset, std::size_t size) {
  if (!incoming_ || parent_ != rank) throw protocol::violation("it passed a broadcast to the wrong member");
  incoming_->on_landed(offset, size);
}

bool relay::advance() {
  if (host_.home().owner().winding_down() || !streams_have_passed()) return false;
  bool finished = true;
  for (auto& [rank, child] : children_) {
    check(rank, child);
    child.send(incoming_ ? incoming_->landed() : part_.memory.size());
    finished = finished && child.finished();
  }
  if (!incoming_ || !parent_) return finished;
  while (const remote_region next = incoming_->open_place()) host_.tell(*parent_, mesh_wire::place{epoch_, next});
  return incoming_->settle() && finished;
}

bool relay::streams_have_passed() {
  if (!part_.streams) return true;
  if (!streams_) {
    streams_.emplace(host_.home().owner(), part_.streams, [this](std::error_code result) {
      streams_result_ = result;
      report_change();
    });
  }
  if (streams_result_ && *streams_result_) throw error(*streams_result_, streams_result_->message());
  return streams_result_.has_value();
}

// A child that turns a write away is seldom the one at fault, so its own word of the cause is worth waiting for.
void relay::check(unsigned rank, const forwarding& child) {
  if (!child.failure()) return;
  if (!child.was_turned_away() || is_out_of_patience_) {
    throw error(child.was_turned_away() ? errc::member_lost : child.failure(),
                fmt::format("a write to {} failed: {}", host_.name_of(rank), child.failure().message()));
  }
  if (!patience_.pending()) patience_.expire_after(host_.home().config().peer_timeout);
}

void relay::on_patience_over() {
  is_out_of_patience_ = true;
  report_change();
}

void relay::report_change() const {
  const std::function<void()> outliving = on_change_;
  outliving();
}

}  // namespace cofab::detail
