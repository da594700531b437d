#include "session/listener_core.hpp"

#include "support/log.hpp"

namespace cofab::detail {

listener_core::listener_core(std::shared_ptr<runtime_core> runtime, std::shared_ptr<acceptor> shared)
    : counted(runtime->owner()),
      runtime_(std::move(runtime)),
      acceptor_(std::move(shared)),
      place_(acceptor_->join(owner().shared_from_this(), *this)) {
  runtime_->add(*this);
}

std::vector<handle> listener_core::open(std::span<const std::shared_ptr<runtime_core>> runtimes,
                                        const std::string& address, const listen_options& how) {
  return open(runtimes, resolve_address(split_address(address)), {}, how);
}

std::vector<handle> listener_core::open(std::span<const std::shared_ptr<runtime_core>> runtimes,
                                        std::vector<socket_address> choices, std::string_view secret,
                                        const listen_options& how) {
  const auto shared =
      std::make_shared<acceptor>(*runtimes.front(), std::move(choices), runtimes.front()->key(secret), how.reuse_port);
  std::vector<handle> made;
  made.reserve(runtimes.size());
  for (const auto& runtime : runtimes) made.emplace_back(new listener_core(runtime, shared));
  return made;
}

void listener_core::on_last_handle() noexcept {
  close();
  unlink();
  owner().dispose(std::unique_ptr<listener_core>(this));
}

void listener_core::shut_down() noexcept { close(); }

void listener_core::leave_port() noexcept {
  if (std::exchange(has_port_, false)) acceptor_->leave(place_);
}

void listener_core::retire() noexcept {
  leave_port();
  hand_on_attachments();
  hand_over();
}

void listener_core::close() noexcept {
  if (std::exchange(closed_, true)) return;
  leave_port();
  while (!handshakes_.empty()) handshakes_.front()->close();
  if (handing_) accepts_.push_front(*std::exchange(handing_, nullptr));
  for (; !ready_.empty(); ready_.pop_front()) ready_.front().as<session_core>().abort();
  while (!accepts_.empty()) owner().complete(accepts_.front(), failure_ ? failure_ : cancelled());
  hand_on_attachments();
}

void listener_core::fail(std::error_code code) noexcept {
  failure_ = code;
  close();
}

void listener_core::offer_every_device() {
  const std::vector<nic_address>& hosts = acceptor_->hosts();
  if (hosts.empty() || runtime_->memory()->traits(hosts.front().nic).target_moves_data) return;
  acceptor_->listen_for_attachments(*runtime_, true);
}

// Its port is free for others now, and its sessions still need rails.
void listener_core::hand_on_attachments() noexcept {
  if (attach_points_.empty()) return;
  try {
    const std::shared_ptr<acceptor> successor =
        runtime_->acceptor_for_attachments(address().with_port(0), acceptor_->key());
    if (successor->hosts().size() < acceptor_->hosts().size()) successor->listen_for_attachments(*runtime_, true);
    while (!attach_points_.empty()) attach_points_.pop_front().move_to(successor);
  } catch (const std::exception& failure) {
    log(log_level::debug, "the sessions from {} get no more rails: {}", address(), failure.what());
  }
}

void listener_core::adopt(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply) {
  const settings& config = runtime_->config();
  const socket_address peer = request->peer();
  try {
    if (handshakes_.size() >= config.max_handshakes) {
      raise(errc::limit_reached, "max_handshakes is {}, and that many are in progress", config.max_handshakes);
    }
    if (ready_.size() >= config.max_sessions) raise(errc::limit_reached, "max_sessions clients wait to be accepted");
    handshakes_.push_front(std::make_unique<handshake>(*this, request, reply));
    handshakes_.front()->place = handshakes_.begin();
  } catch (const std::exception& failure) {
    runtime_->note_refusal(peer, failure.what());
    if (!request) return;
    const auto* const ours = dynamic_cast<const error*>(&failure);
    if (ours && ours->code() == errc::address_not_available) return request->reject({});
    request->reject(protocol::server_handshake::refuse(protocol::refusal::busy).reply);
  }
}

void listener_core::submit(accept_operation& op) {
  if (closed_) return complete(owner(), op, failure_ ? failure_ : errc::closed);
  op.cancel = [](operation& base, cancellation /*type*/) {
    auto& self = static_cast<accept_operation&>(base).listener.as<listener_core>();
    if (self.handing_ == &base) self.handing_ = nullptr;
    self.owner().complete(base, cancelled());
    self.hand_over();
  };
  accepts_.push_back(op);
  hand_over();
}

void listener_core::hand_over() {
  if (handing_ || accepts_.empty()) return;
  while (!ready_.empty() && ready_.front().as<session_core>().failed_silently()) ready_.pop_front();
  if (ready_.empty() && handshakes_.empty() && !has_port_) return close();
  if (ready_.empty()) return;
  handing_ = &accepts_.front();
  owner().complete_unclaimed(*handing_, [](operation& base) noexcept {
    auto& op = static_cast<accept_operation&>(base);
    auto& self = op.listener.as<listener_core>();
    op.made = std::move(self.ready_.front());
    self.ready_.pop_front();
    self.handing_ = nullptr;
    self.hand_over();
  });
}

listener_core::handshake::handshake(listener_core& from, std::unique_ptr<connection_request>& request,
                                    std::span<const std::byte> reply)
    : timer(from.owner()), listener_(from) {
  runtime_core& runtime = *from.runtime_;
  runtime_core::quota quota = runtime.take_quota();
  link_ptr<frame_link> over = runtime.links().accept(request);
  session_ =
      session_core::open(from.runtime_, std::move(quota), std::move(over), protocol::role::acceptor, reply, *this);
  expire_after(runtime.config().connect_timeout);
}

void listener_core::handshake::close() noexcept {
  stop();
  session_ = {};
  std::unique_ptr<handshake> self = std::move(*place);
  listener_.handshakes_.erase(place);
  owner().dispose(std::move(self));
}

const acceptor* listener_core::handshake::enrol(attach_point& point) {
  enrolled_.push_back(point);
  return listener_.acceptor_.get();
}

void listener_core::handshake::on_opened() {
  listener_core& listener = listener_;
  handle opened = std::move(session_);
  listener.attach_points_.splice(enrolled_);
  close();
  listener.ready_.push_back(std::move(opened));
  listener.hand_over();
}

void listener_core::handshake::on_not_opened(std::error_code /*code*/, std::span<const std::byte> /*rejection*/) {
  give_up();
}

void listener_core::handshake::on_expiry() { give_up(); }

void listener_core::handshake::give_up() {
  listener_core& listener = listener_;
  close();
  listener.hand_over();
}

void accept_operation::start() noexcept { listener.as<listener_core>().submit(*this); }

}  // namespace cofab::detail
