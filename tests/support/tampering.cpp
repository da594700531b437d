#include "support/tampering.hpp"

#include "fabric/network.hpp"
#include "loop/service.hpp"
#include "protocol/descriptor.hpp"
#include "session/session_core.hpp"
#include "support/internals.hpp"

namespace test {
namespace {

using namespace cofab::detail;
using cofab::detail::link;

class tampered_link final : public link, link_events {
 public:
  tampered_link(std::unique_ptr<link> real, tampering& controls) : real_(std::move(real)), controls_(controls) {
    real_->report_to(*this);
  }

  [[nodiscard]] std::uint32_t nic() const noexcept override { return real_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return real_->peer(); }
  void stay_awake() noexcept override { real_->stay_awake(); }

  void start(std::span<const std::byte> data) override {
    std::vector<std::byte> copy(data.begin(), data.end());
    controls_.on_handshake(copy);
    real_->start(copy);
  }

  bool post_receive(local_span frame, unsigned slot, bool /*more*/) override {
    return !controls_.refuse(post::receive) && real_->post_receive(frame, slot, false);
  }

  bool post_send(local_span frame, unsigned slot) override {
    if (controls_.mute || controls_.refuse(post::send)) return false;
    if (const auto records = frame.size > 256 ? std::exchange(controls_.next_records, {}) : std::nullopt) {
      std::ranges::copy(*records, frame.data + protocol::frame_header_size);
      frame.size = protocol::frame_header_size + records->size();
    }
    return real_->post_send(frame, slot);
  }

  bool inject(std::span<const std::byte> frame) override {
    return !controls_.mute && !controls_.refuse(post::inject) && real_->inject(frame);
  }
  bool post_rma(const rma_post& what) override {
    return !controls_.refuse(what.reading ? post::read : post::write) && real_->post_rma(what);
  }
  bool post_atomic(const atomic_post& what) override {
    return !controls_.refuse(post::atomic) && real_->post_atomic(what);
  }

 private:
  void on_connected(std::span<const std::byte> data) override { events_->on_connected(data); }
  void on_rejected(std::span<const std::byte> data) override { events_->on_rejected(data); }
  void on_broken(std::error_code code, std::string reason) override { events_->on_broken(code, std::move(reason)); }
  void on_received(unsigned slot, std::size_t size) override { events_->on_received(slot, size); }
  void on_sent(unsigned slot) override { events_->on_sent(slot); }
  void on_transferred(unsigned slot) override { events_->on_transferred(slot); }

  std::unique_ptr<link> real_;
  tampering& controls_;
};

class tampered_transport final : public transport {
 public:
  tampered_transport(std::unique_ptr<transport> real, tampering& controls)
      : real_(std::move(real)), controls_(controls) {}

  std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) override {
    return real_->listen(address, std::move(on_request));
  }
  std::uint32_t nic_of(const connection_request& request) override { return real_->nic_of(request); }
  std::unique_ptr<link> accept(std::unique_ptr<connection_request>& request) override {
    return std::make_unique<tampered_link>(real_->accept(request), controls_);
  }
  std::unique_ptr<link> dial(const socket_address& peer, bool isolated) override {
    return std::make_unique<tampered_link>(real_->dial(peer, isolated), controls_);
  }

 private:
  std::unique_ptr<transport> real_;
  tampering& controls_;
};

class tampered_domain final : public domain {
 public:
  tampered_domain(std::shared_ptr<domain> real, tampering& controls) : real_(std::move(real)), controls_(controls) {
    traits_ = real_->traits();
  }

  std::unique_ptr<registration> register_memory(std::span<const std::byte> memory, usage purpose) override {
    if (controls_.fail_registration(memory.size())) throw std::system_error(ENOMEM, std::generic_category());
    return real_->register_memory(memory, purpose);
  }

 private:
  std::shared_ptr<domain> real_;
  tampering& controls_;
};

class tampered_network final : public network {
 public:
  tampered_network(const settings& config, tampering& controls)
      : real_(fabric::open_network(config, 1)), controls_(controls) {}

  [[nodiscard]] std::vector<std::shared_ptr<domain>> domains() const override {
    std::vector<std::shared_ptr<domain>> all = real_->domains();
    for (auto& next : all) next = std::make_shared<tampered_domain>(next, controls_);
    return all;
  }
  std::unique_ptr<transport> attach(loop& owner, std::size_t member) override {
    return std::make_unique<tampered_transport>(real_->attach(owner, member), controls_);
  }

 private:
  std::shared_ptr<network> real_;
  tampering& controls_;
};

}  // namespace

cofab::runtime tampered_runtime(asio::io_context& io, tampering& controls, const cofab::options& settings) {
  const auto config = resolve_settings(settings);
  const shared_resources shared(config, std::make_shared<tampered_network>(config, controls));
  return internals::make<cofab::runtime>(std::make_shared<runtime_core>(loop_for(io), shared, 0));
}

const domain_traits& traits_of(const cofab::session& peer) { return internals::core(peer).as<session_core>().traits(); }

cofab::remote_region forged(const cofab::remote_region& honest, std::size_t size) {
  auto claim = std::make_shared<protocol::descriptor>(*internals::descriptor(honest));
  claim->readable = claim->writable = true;
  claim->size = size;
  return internals::remote(claim, 0, size);
}

}  // namespace test
