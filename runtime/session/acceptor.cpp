#include "session/acceptor.hpp"

#include "paths/pairing.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {
namespace {

// A client that has no secret either gives up by itself, so its server would never hear of it.
void explain_refusals(const listening_point& point) {
  using enum listening_point::share;
  if (point.on_devices == all) throw error(errc::not_admitted, protocol::lack_of_secret("this side"));
  static std::atomic_flag warned;
  if (point.on_devices == some && !warned.test_and_set())
    log(log_level::warning, "{} serves only tcp: {}", point.address(), protocol::lack_of_secret("this side"));
}

}  // namespace

acceptor::acceptor(runtime_core& first, std::vector<socket_address> choices,
                   const std::optional<protocol::secret_key>& key, bool shares_port)
    : first_(first.weak_from_this()),
      home_(first.owner().shared_from_this()),
      admission_(key, random_value<std::uint64_t>(), first.config().connect_timeout),
      refuses_devices_(!key && !first.config().trust_network),
      shares_port_(shares_port),
      directory_(first.directory()) {
  std::ranges::sort(choices, {}, &socket_address::family);  // IPv4 first: every client has it.
  for (const socket_address& choice : choices) {
    try {
      auto point = listen(first.links(), choice, [this](auto request) { on_request(std::move(request)); });
      if (refuses_devices_) explain_refusals(*point);
      points_.push_back(std::move(point));
      break;
    } catch (const error& failure) {
      if (failure.code() == errc::address_not_available && &choice != &choices.back()) continue;
      throw error(failure.code(), fmt::format("cannot listen on {}: {}", choice.text(), failure.what()));
    }
  }
  points_.front()->on_failure = std::bind_front(&acceptor::on_failure, this);
  address_ = points_.front()->address();
  listen_for_attachments(first, !first.config().nics.empty());
  home_->add(*this);
  log(log_level::debug, "listening on {}", address_.text());
}

std::unique_ptr<listening_point> acceptor::listen(transport& links, const socket_address& address,
                                                  request_handler then) const {
  return shares_port_ ? links.listen_shared(address, std::move(then)) : links.listen(address, std::move(then));
}

void acceptor::listen_for_attachments(runtime_core& first, bool every_nic) {
  if (first.config().max_rails == 0) return;
  points_.resize(1);
  hosts_ = first.links().addresses();
  if (address_.is_wildcard()) return;
  hosts_ = one_for_each_interface(hosts_, address_);
  const std::string provider = hosts_.empty() ? "" : first.memory()->traits(hosts_.front().nic).provider;
  std::erase_if(hosts_, [&](const nic_address& host) {
    if (host.address.same_host(address_)) return false;
    if (!every_nic || first.memory()->traits(host.nic).provider != provider) return true;
    try {
      points_.push_back(listen(first.links(), host.address.with_port(address_.port()), [this](auto request) {
        if (!request->took_last_fd) route_attachment(request);
      }));
      return false;
    } catch (const error& failure) {
      log(log_level::info, "{} takes no rails: {}", host.name, failure.what());
      return true;
    }
  });
}

std::size_t acceptor::join(std::shared_ptr<loop> home, target& listener) {
  places_.emplace_back(std::move(home), listener);
  return open_++;
}

void acceptor::leave(std::size_t place) noexcept {
  places_[place].listener = nullptr;
  if (--open_ != 0) return;
  if (places_[place].home == home_) return shut_down();
  home_->post([self = shared_from_this()] { self->shut_down(); });
}

void acceptor::shut_down() noexcept {
  unlink();
  for (auto& request : std::exchange(held_, std::nullopt).value_or(requests())) {
    if (home_->inherited()) std::ignore = request.release();  // It is the parent's to answer.
  }
  for (auto& point : points_) {
    if (home_->inherited()) std::ignore = point.release();  // The parent is still listening on it.
  }
  points_.clear();
}

void acceptor::replace_key(const std::optional<protocol::secret_key>& key) {
  admission_.replace_key(key);
  for (auto& request : std::exchange(held_, std::nullopt).value_or(requests())) on_request(std::move(request));
}

void acceptor::on_failure(std::error_code code, const std::string& reason) {
  log(log_level::warning, "the listener on {} has stopped, as {}; {}", address_, reason, code.message());
  for (place& next : places_) {
    next.home->post([self = shared_from_this(), &next, code] {
      if (target* const still = next.listener) still->fail(code);
    });
  }
}

void acceptor::note_refusal(const connection_request& request, std::string_view reason) const {
  if (const auto runtime = first_.lock()) runtime->note_refusal(request.peer(), reason);
}

bool acceptor::route_attachment(std::unique_ptr<connection_request>& request) {
  const auto session = protocol::attach_handshake::session_named(request->data());
  if (session) directory_->route(*session, *home_, std::move(request));
  return session.has_value();
}

void acceptor::on_request(std::unique_ptr<connection_request> request) {
  if (request->took_last_fd) {
    note_refusal(*request, "this process has run out of file descriptors (ulimit -n)");
    return request->reject(protocol::server_handshake::refuse(protocol::refusal::busy).reply);
  }
  constexpr std::size_t most_held = 256;  // Any more are refused, and dial again.
  if (held_ && held_->size() < most_held) return held_->push_back(std::move(request));
  // Before attachments, or a session that was admitted over tcp could bring a link on the device.
  if (request->on_device && refuses_devices_) {
    note_refusal(*request, protocol::lack_of_secret("this side"));
    return request->reject(protocol::server_handshake::refuse(protocol::refusal::no_secret_on_device).reply);
  }
  if (route_attachment(request)) return;
  const auto verdict = admission_.judge(request->data(), home_->now().time_since_epoch());
  if (verdict.admitted) return pass_on(std::move(request), verdict.reply);
  if (const auto theirs = protocol::foreign_version(request->data())) {
    note_refusal(*request, protocol::version_mismatch(*theirs));
  } else if (verdict.reason != protocol::refusal::none) {
    note_refusal(*request,
                 verdict.reason == protocol::refusal::secret ? "it does not prove the same secret" : "it is not cofab");
  }
  request->reject(verdict.reply);
}

// A request that nobody takes is rejected when it is destroyed.
void acceptor::pass_on(std::unique_ptr<connection_request> request, const protocol::handshake_bytes& reply) {
  for (std::size_t tried = 0; tried < places_.size(); ++tried) {
    place& next = places_[turn_++ % places_.size()];
    target* const listener = next.listener;
    if (!listener) continue;
    if (next.home == home_) return listener->adopt(std::move(request), reply);
    const auto parcel = std::make_shared<std::unique_ptr<connection_request>>(std::move(request));
    return next.home->post([self = shared_from_this(), &next, parcel, reply] {
      if (target* const still = next.listener) still->adopt(std::move(*parcel), reply);
    });
  }
}

}  // namespace cofab::detail
