// runtime::async_connect: resolve, then try each address in turn, all under one deadline.
#include <cofab/detail/runtime_operations.hpp>

#include "link/interfaces.hpp"
#include "loop/background_step.hpp"
#include "session/session_core.hpp"
#include "support/log.hpp"
#include "support/random.hpp"

namespace cofab::detail {
namespace {

// Of a name's addresses, the one that got furthest says most about why there is no session.
int weight(std::error_code failure) noexcept {
  if (!failure) return 0;
  if (failure == errc::unreachable || failure == errc::address_not_available) return 1;
  return failure == errc::connection_refused ? 2 : 3;
}

}  // namespace

/// Owns itself until it completes its operation.
class dialer final : public disposable, closable, timer, session_opener, link_events {
 public:
  explicit dialer(connect_operation& op)
      : timer(op.runtime->owner()),
        op_(op),
        runtime_(*op.runtime),
        deadline_(owner().now() + runtime_.config().connect_timeout) {
    runtime_.add(*this);
    op.in_progress = this;
    op.cancel = [](operation& base, cancellation /*type*/) {
      static_cast<connect_operation&>(base).in_progress->finish(cancelled());
    };
  }

  void start() {
    guarded([this] {
      expire_at(deadline_);
      const host_and_port parts = split_address(op_.address);
      if (const auto numeric = numeric_address(parts)) {
        left_ = {*numeric};
        return try_next_address();
      }
      background_.share(
          owner(), op_.address, [parts] { return std::any(resolve_address(parts)); },
          std::bind_front(&dialer::on_resolved, this));
    });
  }

 private:
  template <class Step>
  void guarded(Step step) {
    try {
      step();
    } catch (const error& failure) {
      attempt_failed(failure.code(), failure.what());
    } catch (const std::runtime_error& failure) {
      const int code = code_of(failure).value_or(std::error_code()).value();
      attempt_failed(classify_errno(code == EAGAIN ? ENOMEM : code), failure.what());
    } catch (const std::bad_alloc&) {
      finish(errc::out_of_resources);
    }
  }

  void on_resolved(const std::exception_ptr& failure, const std::any& result) {
    guarded([&] {
      if (failure) std::rethrow_exception(failure);
      const auto& found = std::any_cast<const std::vector<socket_address>&>(result);
      left_.assign(found.rbegin(), found.rend());
      try_next_address();
    });
  }

  void on_prepared(const std::exception_ptr& failure) {
    guarded([&] { failure ? std::rethrow_exception(failure) : connect(); });
  }

  void try_next_address() {
    peer_ = left_.back();
    // An address that never answers must leave time for the others.
    const time_point now = owner().now();
    expire_at(now + (deadline_ - now) / static_cast<int>(left_.size()));
    left_.pop_back();
    if (peer_.is_wildcard())
      peer_ = numeric_address({peer_.family() == AF_INET ? "127.0.0.1" : "::1", peer_.port()}).value_or(peer_);
    // The server could guess our keys, too. So could one on this host, before the session has moved to shared memory.
    if (!key() && !runtime_.config().trust_network && runtime_.links().reaches_by_device(peer_))
      throw error(errc::not_admitted, protocol::lack_of_secret("this side"));
    handshake_.emplace(key(), random_value<protocol::nonce>());
    if (std::function<void()> work = runtime_.links().preparation({peer_}))
      return background_.run(owner(), std::move(work), std::bind_front(&dialer::on_prepared, this));
    connect();
  }

  void send_probe(const protocol::handshake_bytes& request) {
    probe_ = runtime_.links().dial({.peer = peer_, .isolated = true});
    probe_->report_to(*this, probe_counts_);
    probe_->start(request);
  }

  void connect() {
    const protocol::handshake_bytes request = handshake().request();
    runtime_core::quota quota = runtime_.take_quota();
    if (handshake().probing()) return send_probe(request);
    link_ptr<frame_link> over = runtime_.links().dial({.peer = peer_});
    session_ =
        session_core::open(op_.runtime, std::move(quota), std::move(over), protocol::role::dialler, request, *this);
  }

  void attempt_failed(std::error_code code, std::string_view cause) {
    if (std::exchange(complained_, false)) code = errc::not_admitted;
    log(log_level::debug, "connecting to {:?} failed: {}", std::string_view(op_.address).substr(0, 300), cause);
    if (weight(code) >= weight(failure_)) {
      failure_ = code;
      if (op_.cause) *op_.cause = cause;
    }
    if (left_.empty()) return finish(failure_);
    guarded([this] {
      drop_attempt();
      try_next_address();
    });
  }

  void drop_attempt() noexcept {
    background_.disown();
    probe_.reset();
    session_ = {};
  }

  void finish(std::error_code result) noexcept {
    drop_attempt();
    stop();
    unlink();
    owner().complete(op_, result);
    owner().dispose(std::unique_ptr<dialer>(this));
  }

  protocol::client_handshake& handshake() { return *handshake_; }  // NOLINT(bugprone-unchecked-optional-access)

  void shut_down() noexcept override { finish(cancelled()); }
  void on_expiry() override {
    attempt_failed(errc::timed_out, fmt::format("{} did not answer within connect_timeout",
                                                peer_.valid() ? peer_.text() : "the name service"));
  }

  std::error_code vet(std::span<const std::byte> data) override { return handshake().on_accepted(data); }

  [[nodiscard]] std::optional<protocol::secret_key> key() const override { return runtime_.key(op_.secret); }
  [[nodiscard]] socket_address dialled() const noexcept override { return peer_; }

  void on_opened() override {
    op_.made = std::move(session_);
    finish({});
  }

  void on_not_opened(std::error_code code, std::span<const std::byte> rejection) override {
    if (code == errc::connection_refused) return on_rejected(rejection);
    attempt_failed(code, session_.as<session_core>().close_reason());
  }

  // The rest are a probe's events. It posts nothing, and a server that holds the secret always rejects it.

  void on_rejected(std::span<const std::byte> data) override {
    if (const auto theirs = protocol::foreign_version(data))
      return guarded([&] { attempt_failed(errc::incompatible_peer, protocol::version_mismatch(*theirs)); });
    if (const auto reply = protocol::handshake::decode(data);
        reply && reply->reason == protocol::refusal::no_secret_on_device)
      return guarded([&] { attempt_failed(errc::not_admitted, protocol::lack_of_secret("the server")); });
    const std::error_code code = complained_ ? errc::not_admitted : handshake().on_rejected(data);
    const std::optional<protocol::handshake_bytes> complaint = handshake().take_complaint();
    if (code && !complaint) return attempt_failed(code, code.message());
    complained_ = complaint.has_value();
    guarded([&] {
      drop_attempt();
      complaint ? send_probe(*complaint) : connect();
    });
  }

  void on_connected(std::span<const std::byte> data) override {
    attempt_failed(vet(data), "the server asked for no proof");
  }
  void on_broken(std::error_code code, std::string_view reason) override { attempt_failed(code, reason); }

  connect_operation& op_;
  runtime_core& runtime_;
  time_point deadline_;
  background_step background_;
  std::vector<socket_address> left_;
  socket_address peer_;
  std::optional<protocol::client_handshake> handshake_;
  session_stats probe_counts_;
  link_ptr<frame_link> probe_;
  handle session_;
  std::error_code failure_;
  bool complained_ = false;  // The probe is only telling the server that the secrets differ.
};

void connect_operation::start() noexcept {
  try {
    std::make_unique<dialer>(*this).release()->start();
  } catch (const std::bad_alloc&) {
    complete(runtime->owner(), *this, errc::out_of_resources);
  }
}

}  // namespace cofab::detail
