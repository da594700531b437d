#include "support/tampering.hpp"

#include "fabric/network.hpp"
#include "link/connected/queue_pair_transport.hpp"
#include "loop/service.hpp"
#include "protocol/descriptor.hpp"
#include "session/session_core.hpp"
#include "support/internals.hpp"

namespace test {
namespace {

using namespace cofab::detail;

class tampered_pair final : public queue_pair {
 public:
  tampered_pair(std::unique_ptr<queue_pair> real, tampering& controls) : real_(std::move(real)), controls_(controls) {}

  [[nodiscard]] std::uint32_t nic() const noexcept override { return real_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return real_->peer(); }
  [[nodiscard]] socket_address local() const noexcept override { return real_->local(); }
  void start(queue_pair_events& events, std::span<const std::byte> data) override { real_->start(events, data); }
  void close() noexcept override { real_->close(); }
  void stay_awake() noexcept override { real_->stay_awake(); }

  bool post_receive(local_span frame, unsigned slot, bool /*more*/) override {
    return !controls_.refuse(post::receive) && real_->post_receive(frame, slot, false);
  }
  bool post_send(local_span frame, unsigned slot) override {
    return !controls_.refuse(post::send) && real_->post_send(frame, slot);
  }
  bool inject(std::span<const std::byte> frame) override {
    return !controls_.refuse(post::inject) && real_->inject(frame);
  }
  bool post_rma(const rma_post& what) override {
    return !controls_.refuse(what.reading ? post::read : post::write) && real_->post_rma(what);
  }
  bool post_atomic(const atomic_post& what, local_span words) override {
    return !controls_.refuse(post::atomic) && real_->post_atomic(what, words);
  }

 private:
  std::unique_ptr<queue_pair> real_;
  tampering& controls_;
};

class tampered_pairs final : public queue_pair_transport {
 public:
  tampered_pairs(loop& owner, std::shared_ptr<registry> memory, std::unique_ptr<transport> real, tampering& controls)
      : queue_pair_transport(owner, std::move(memory)),
        real_(static_cast<queue_pair_transport*>(real.release())),
        controls_(controls) {}

  std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) override {
    return real_->listen(address, std::move(on_request));
  }
  std::vector<nic_address> addresses() override { return real_->addresses(); }
  std::uint32_t nic_of(const connection_request& request) override { return real_->nic_of(request); }
  std::unique_ptr<queue_pair> accept_pair(std::unique_ptr<connection_request>& request) override {
    return std::make_unique<tampered_pair>(real_->accept_pair(request), controls_);
  }
  std::unique_ptr<queue_pair> dial_pair(const dial_request& wanted) override {
    return std::make_unique<tampered_pair>(real_->dial_pair(wanted), controls_);
  }

 private:
  std::unique_ptr<queue_pair_transport> real_;
  tampering& controls_;
};

template <class Seam>
class tampered : public Seam {
 public:
  tampered(loop& owner, link_ptr<Seam> real, tampering& controls)
      : Seam(owner, real->traits()), real_(std::move(real)), controls_(controls) {}

  [[nodiscard]] std::uint32_t nic() const noexcept override { return real_->nic(); }
  [[nodiscard]] socket_address peer() const noexcept override { return real_->peer(); }
  [[nodiscard]] socket_address local() const noexcept override { return real_->local(); }
  void report_to(link_events& events, cofab::session_stats& counts) noexcept override {
    real_->report_to(events, counts);
  }

  void start(std::span<const std::byte> data) override {
    std::vector<std::byte> copy(data.begin(), data.end());
    controls_.on_handshake(copy);
    real_->start(copy);
  }

  void learn_peer(std::uint32_t receives, std::size_t size) noexcept override { real_->learn_peer(receives, size); }
  void tick() override { real_->tick(); }
  [[nodiscard]] std::size_t bytes_held() const noexcept override { return real_->bytes_held(); }

 protected:
  void close() noexcept override { real_.reset(); }

  link_ptr<Seam> real_;
  tampering& controls_;
};

struct tampered_link final : tampered<frame_link> {
  using tampered::tampered;

  [[nodiscard]] std::optional<std::uint32_t> rail_nic() const noexcept override { return real_->rail_nic(); }
  [[nodiscard]] frame_flow* flow() noexcept override { return real_->flow(); }
  [[nodiscard]] std::uint32_t receives() const noexcept override { return real_->receives(); }
  std::span<std::byte> begin_frame(std::size_t wanted) override {
    return controls_.mute ? std::span<std::byte>() : real_->begin_frame(wanted);
  }
  void send_frame(std::size_t size) override { real_->send_frame(size); }
};

struct tampered_rail final : tampered<rail_link>, transfer_events {
  tampered_rail(loop& owner, link_ptr<rail_link> real, tampering& controls)
      : tampered(owner, std::move(real), controls) {
    real_->report_transfers_to(*this);
  }

  bool post_rma(const rma_post& what) override { return real_->post_rma(what); }
  bool post_atomic(const atomic_post& what) override { return real_->post_atomic(what); }
  bool send_records(std::span<const std::byte> records) override {
    return !controls_.mute && real_->send_records(records);
  }
  void on_transferred(unsigned slot, std::uint64_t fetched) override { transfers_->on_transferred(slot, fetched); }
};

class tampered_transport final : public transport {
 public:
  tampered_transport(loop& owner, std::unique_ptr<transport> real, tampering& controls)
      : owner_(owner), real_(std::move(real)), controls_(controls) {}

  std::unique_ptr<listening_point> listen(const socket_address& address, request_handler on_request) override {
    return real_->listen(address, std::move(on_request));
  }
  link_ptr<frame_link> accept(std::unique_ptr<connection_request>& request) override {
    return make_link<tampered_link>(owner_, real_->accept(request), controls_);
  }
  std::vector<nic_address> addresses() override { return real_->addresses(); }
  link_ptr<frame_link> dial(const dial_request& wanted) override {
    return make_link<tampered_link>(owner_, real_->dial(wanted), controls_);
  }
  link_ptr<rail_link> accept_rail(std::unique_ptr<connection_request>& request, rail_frames size) override {
    return make_link<tampered_rail>(owner_, real_->accept_rail(request, size), controls_);
  }
  link_ptr<rail_link> dial_rail(const dial_request& wanted, rail_frames size) override {
    return make_link<tampered_rail>(owner_, real_->dial_rail(wanted, size), controls_);
  }

 private:
  loop& owner_;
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
  std::unique_ptr<transport> attach(loop& owner, std::shared_ptr<registry> memory, std::size_t member) override {
    std::unique_ptr<transport> real = real_->attach(owner, memory, member);
    if (dynamic_cast<queue_pair_transport*>(real.get()))
      real = std::make_unique<tampered_pairs>(owner, memory, std::move(real), controls_);
    return std::make_unique<tampered_transport>(owner, std::move(real), controls_);
  }

 private:
  std::shared_ptr<network> real_;
  tampering& controls_;
};

}  // namespace

cofab::runtime tampered_runtime(asio::io_context& io, tampering& controls, const cofab::options& settings) {
  const auto config = resolve_settings(settings);
  const shared_resources shared(config, std::make_shared<tampered_network>(config, controls));
  return internals::make<cofab::runtime>(
      std::make_shared<runtime_core>(loop_for(io, nullptr, shared.config.event_loop), shared, 0));
}

const domain_traits& traits_of(const cofab::session& peer) {
  return internals::core(peer).as<session_core>().context().rail_traits();
}

bool has_rma(const cofab::session& peer) { return internals::core(peer).as<session_core>().rails().allowed(); }

void send_records(const cofab::session& peer, std::span<const std::byte> records) {
  frame_writer& frames = internals::core(peer).as<session_core>().context().frames;
  std::byte* const place = frames.try_reserve(records.size());
  REQUIRE(place);
  std::ranges::copy(records, place);
  frames.flush();
}

cofab::remote_region with_keys_of(const cofab::remote_region& stale, const cofab::remote_region& successor) {
  auto made = std::make_shared<protocol::descriptor>(*internals::descriptor(stale));
  for (protocol::nic_key& key : made->keys) {
    if ((key.nic & protocol::claim_bit) == 0) key = *internals::descriptor(successor)->key_for(key.nic);
  }
  return internals::remote(made, 0, stale.size());
}

cofab::remote_region forged(const cofab::remote_region& honest, std::size_t size) {
  auto claim = std::make_shared<protocol::descriptor>(*internals::descriptor(honest));
  claim->readable = claim->writable = true;
  claim->size = size;
  return internals::remote(claim, 0, size);
}

}  // namespace test
