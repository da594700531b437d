#include "fabric/connected_endpoint.hpp"

#include <algorithm>

#include "link/interfaces.hpp"
#include "support/log.hpp"

namespace cofab::detail::fabric {

connected_endpoint::connected_endpoint(endpoint_place place, fi_info& info)
    : posting_endpoint(std::move(place.completions)),
      nic_(std::move(place.on)),
      index_(place.index),
      event_queue_(std::move(place.events)),
      peer_(info.dest_addr) {
  info.tx_attr->size = std::min(info.tx_attr->size, transmit_depth);
  info.rx_attr->size = std::min(info.rx_attr->size, receive_depth);
  try {
    event_sink* const sink = this;
    endpoint_ = open<fid_ep>("fi_endpoint", [&](auto out) { return fi_endpoint(nic_->handle(), &info, out, sink); });
    ++queue_->links;
    check(fi_ep_bind(endpoint_.get(), &event_queue_->handle()->fid, 0), "fi_ep_bind");
    check(fi_ep_bind(endpoint_.get(), &queue_->handle()->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION),
          "fi_ep_bind");
    errno = EIO;  // verbs returns errno, and so reports success for a failure that does not set it.
    check(fi_enable(endpoint_.get()), "fi_enable");
    event_queue_->attach(*sink);
    if (place.events_are_private) event_queue_->set_sole_sink(sink);
  } catch (...) {
    connected_endpoint::close();
    throw;
  }
}

void connected_endpoint::sever() noexcept {
  if (!endpoint_ || !connected_ || ending_ != ending::none) return;
  ending_ = reads_in_flight() && nic_->row().break_socket_before_close ? ending::disconnected : ending::shut_down;
  // A forked child holds the socket too, so closing alone would tell the peer nothing.
  ending_ == ending::disconnected ? disconnect_socket() : (void)fi_shutdown(endpoint_.get(), 0);
}

void connected_endpoint::close() noexcept {
  event_sink::unlink();
  if (!endpoint_) return;
  if (connected_) {
    connected_endpoint::sever();
    if (ending_ == ending::disconnected) {
      await_flush();
      fi_shutdown(endpoint_.get(), 0);
    }
    event_queue_->forget(&endpoint_->fid);
  }
  close_endpoint();
  request_.reset();
  event_queue_->set_sole_sink(nullptr);
}

// Makes the provider meet the end of the stream by itself, on the path where it cleans up properly. It does not give
// out its socket, so that is found among the queue's by its addresses. Unlike a shutdown, this discards what has
// arrived and not been read.
void connected_endpoint::disconnect_socket() {
  const sockaddr nowhere{AF_UNSPEC, {}};
  const auto broken = [&, ours = local()](int fd) {
    if (socket_address::peer_of(fd) != peer_ || socket_address::local_of(fd) != ours) return false;
    std::ignore = ::connect(fd, &nowhere, sizeof nowhere);
    // The provider cleans up properly only at the end of a stream, so it must meet that and not an error.
    int reset = 0;
    socklen_t size = sizeof reset;
    ::getsockopt(fd, SOL_SOCKET, SO_ERROR, &reset, &size);
    ::shutdown(fd, SHUT_RDWR);
    return true;
  };
  const auto still_connected = [this] {
    sockaddr_storage storage{};
    std::size_t size = sizeof storage;
    return fi_getpeer(endpoint_.get(), &storage, &size) == 0;
  };
  if (const std::vector<int> known = queue_->fds(); !known.empty()) {
    (void)std::ranges::find_if(known, broken);
  } else {
    for (int fd = 0; (fd % 256 != 0 || still_connected()) && !broken(fd);) ++fd;
  }
}

// If the rounds run out, the provider is stuck behind a frame that has no receive, which is not the middle of a reply.
void connected_endpoint::await_flush() {
  constexpr int most_rounds = 4096;
  const completion_sink* const self = this;
  const auto flushed = [self](const completion& done) { return done.of->sink == self && done.error == FI_ECANCELED; };
  for (int round = 0; round < most_rounds && !failed_in_provider() && !queue_->holds(flushed); ++round) queue_->drain();
}

void connected_endpoint::start(queue_pair_events& events, std::span<const std::byte> data) {
  events_ = &events;
  const int status = request_ ? fi_accept(endpoint_.get(), data.data(), data.size())
                              : fi_connect(endpoint_.get(), peer_.data(), data.data(), data.size());
  if (status != 0) {
    return fail(classify_errno(-status), fmt::format("connecting failed with {}", describe_failure(status)));
  }
  if (request_) static_cast<fabric_request&>(*request_).set_answered();
  request_.reset();
  queue_->wake();
}

void connected_endpoint::on_event(std::uint32_t event, info_ptr /*info*/, std::span<const std::byte> data) {
  if (event == FI_SHUTDOWN) return fail(errc::peer_lost, connection_ended);
  connected_ = true;
  queue_->wake();
  events_->on_connected(data);
}

void connected_endpoint::on_error(int code, std::span<const std::byte> data) {
  if (!connected_ && code == FI_ECONNREFUSED) return events_->on_rejected(data);
  // verbs' word for a bond that has failed over, which the connection may well outlive.
  if (connected_ && code == FI_EADDRNOTAVAIL) return log(log_level::info, "the path to {} has changed", peer_);
  std::error_code ours = classify_errno(code);
  // Something answered, and then did not speak the provider's protocol.
  if (ours == errc::fabric_failure) ours = errc::incompatible_peer;
  if (connected_ || code == ECONNRESET || code == EPIPE) ours = errc::peer_lost;
  const bool unexplained = ours == errc::incompatible_peer && code == FI_EIO;
  fail(ours, unexplained ? "the peer hung up in the handshake: it died just then, or is another kind of server"
                         : "the connection manager reported " + describe_failure(code));
}

// A connection can do without events, since heartbeats notice its end.
void connected_endpoint::on_queue_failed(std::error_code code, const std::string& reason) {
  if (!connected_) fail(code, reason);
}

}  // namespace cofab::detail::fabric
