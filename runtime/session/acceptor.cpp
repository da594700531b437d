#include "session/acceptor.hpp"

#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {

acceptor::acceptor(runtime_core& first, const std::string& address)
    : home_(first.owner().shared_from_this()),
      admission_(first.key(), random_value<std::uint64_t>(), first.config().connect_timeout,
                 first.config().versions()) {
  std::vector<socket_address> choices = resolve_address(split_address(address));
  std::ranges::sort(choices, {}, &socket_address::family);  // IPv4 first: every client has it.
  for (const socket_address& choice : choices) {
    try {
      point_ = first.links().listen(choice, [this](auto request) { on_request(std::move(request)); });
      break;
    } catch (const error& failure) {
      if (failure.code() == errc::address_not_available && &choice != &choices.back()) continue;
      throw error(failure.code(), fmt::format("cannot listen on {}: {}", choice.text(), failure.what()));
    }
  }
  address_ = point_->address();
  home_->add(*this);
  log(log_level::debug, "listening on {}", address_.text());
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
  point_.reset();
}

void acceptor::on_request(std::unique_ptr<connection_request> request) {
  const auto verdict = admission_.judge(request->data(), home_->now().time_since_epoch());
  if (verdict.admitted) return pass_on(std::move(request), verdict.reply);
  if (verdict.reason != protocol::refusal::none) {
    log(log_level::info, "refused {}: {}", request->peer().text(),
        verdict.reason == protocol::refusal::secret ? "it does not prove the same secret"
                                                    : "it speaks no version of ours");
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
