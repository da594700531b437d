#include "simulation/machine.hpp"

#include "simulation/simulated_link.hpp"
#include "staging/staged_link.hpp"

namespace simulation {
namespace {

std::array<std::weak_ptr<machine>, node_count> machines;

template <class Base>
struct with_cleanup : Base {
  explicit with_cleanup(std::function<void()> last) : cleanup(std::move(last)) {}
  ~with_cleanup() override { cleanup(); }
  std::function<void()> cleanup;
};

struct listening final : with_cleanup<detail::listening_point> {
  using with_cleanup::with_cleanup;
  [[nodiscard]] detail::socket_address address() const noexcept override { return bound; }
  detail::socket_address bound;
};

std::unique_ptr<connection> connect(std::shared_ptr<machine> from, const detail::socket_address& peer) {
  const auto number = static_cast<std::size_t>(peer.text().at(std::string_view("127.0.0.").size()) - '1');
  return std::make_unique<connection>(std::move(from), number, peer.port());
}

class simulated_pairs final : public detail::queue_pair_transport {
 public:
  simulated_pairs(detail::loop& owner, std::shared_ptr<detail::registry> memory, std::shared_ptr<machine> on)
      : queue_pair_transport(owner, std::move(memory)), machine_(std::move(on)) {}

  std::unique_ptr<detail::listening_point> listen(const detail::socket_address& address,
                                                  detail::request_handler on_request) override {
    machine_->listeners[address.port()] = std::move(on_request);
    auto point = std::make_unique<listening>([on = machine_, address] { on->listeners.erase(address.port()); });
    point->bound = address;
    return point;
  }

  std::unique_ptr<detail::queue_pair> accept_pair(std::unique_ptr<detail::connection_request>& request) override {
    return pair_over(std::make_unique<connection>(std::move(request)));
  }

  std::unique_ptr<detail::queue_pair> dial_pair(const detail::socket_address& peer, bool /*isolated*/) override {
    return pair_over(connect(machine_, peer));
  }

 private:
  std::shared_ptr<machine> machine_;
};

}  // namespace

class machine::transport final : public detail::transport, public detail::poller {
 public:
  transport(detail::loop& owner, std::shared_ptr<detail::registry> memory, std::shared_ptr<machine> on)
      : poller(owner, {}), machine_(std::move(on)), pairs_(owner, std::move(memory), machine_) {
    machine_->attached_ = this;
  }
  ~transport() override { machine_->attached_ = nullptr; }

  std::unique_ptr<detail::listening_point> listen(const detail::socket_address& address,
                                                  detail::request_handler on_request) override {
    return pairs_.listen(address, std::move(on_request));
  }

  detail::link_ptr accept(std::unique_ptr<detail::connection_request>& request, std::uint8_t version) override {
    return machine_->staged_ ? stage(std::make_unique<connection>(std::move(request)))
                             : pairs_.accept(request, version);
  }

  detail::link_ptr dial(const detail::socket_address& peer, bool isolated) override {
    return machine_->staged_ ? stage(connect(machine_, peer)) : pairs_.dial(peer, isolated);
  }

  std::deque<std::function<void()>> reports;

 private:
  detail::link_ptr stage(std::unique_ptr<connection> made) {
    return detail::make_link<detail::staged_link>(owner(), path_over(std::move(made)), machine_->staged_);
  }

  bool poll() override {
    const bool found = !reports.empty();
    for (; !reports.empty(); reports.pop_front()) reports.front()();
    return found;
  }
  bool may_sleep() override { return true; }

  std::shared_ptr<machine> machine_;
  simulated_pairs pairs_;
};

machine::machine(std::size_t number) : index(number) {
  traits_ = current().traits;
  if (current().connectionless) staged_ = std::make_shared<detail::staged_domain>(traits_.provider, traits_.name);
}

std::string machine::address_of(std::size_t number, std::uint16_t port) {
  return fmt::format("127.0.0.{}:{}", number + 1, port);
}

std::shared_ptr<machine> machine::numbered(std::size_t number) {
  auto found = machines.at(number).lock();
  return found && found->attached_ ? found : nullptr;
}

void machine::power_on() { machines.at(index) = weak_from_this(); }

std::unique_ptr<detail::registration> machine::register_memory(std::span<const std::byte> memory,
                                                               detail::usage purpose) {
  world& w = current();
  if (w.faulty && w.one_in(w.registration_failure_odds)) throw std::system_error(ENOMEM, std::generic_category());
  const std::uint64_t key = ++last_key_;
  auto made = std::make_unique<with_cleanup<detail::registration>>([self = shared_from_this(), key] {
    self->keys_.erase(key);
    --current().open_registrations;
  });
  ++w.open_registrations;
  made->key = key;
  made->descriptor = reinterpret_cast<void*>(key);
  made->base = traits_.registers_local_memory ? key << 32U : 0;
  purpose.remote_write |= purpose.read_sink && traits_.read_sink_is_writable;
  keys_[key] = {{const_cast<std::byte*>(memory.data()), memory.size()}, purpose, made->base};
  return made;
}

std::vector<std::shared_ptr<detail::domain>> machine::domains() const {
  if (staged_) return {staged_};
  return {std::const_pointer_cast<machine>(shared_from_this())};
}

std::unique_ptr<detail::transport> machine::attach(detail::loop& owner, std::shared_ptr<detail::registry> memory,
                                                   std::size_t /*member*/) {
  return std::make_unique<transport>(owner, std::move(memory), shared_from_this());
}

std::optional<std::span<std::byte>> machine::resolve(const remote_span& named, bool writing) const {
  const auto found = keys_.find(named.key);
  if (found == keys_.end()) return std::nullopt;
  const registered& entry = found->second;
  const std::uint64_t offset = named.address - entry.base;
  require(
      offset + named.size <= entry.memory.size() && (writing ? entry.purpose.remote_write : entry.purpose.remote_read),
      "an access that the descriptor forbids was posted");
  return entry.memory.subspan(offset, named.size);
}

void machine::use(const local_span& memory, bool detail::usage::* purpose) const {
  current().touch({memory.data, memory.size}, false);
  if (!traits_.registers_local_memory) return;
  const auto found = keys_.find(reinterpret_cast<std::uintptr_t>(memory.descriptor));
  require(found != keys_.end(), "a registration was closed under a post in flight");
  const registered& entry = found->second;
  require(memory.data >= entry.memory.data() &&
              memory.data + memory.size <= entry.memory.data() + entry.memory.size() &&
              (!purpose || entry.purpose.*purpose),
          "a post used the wrong registration");
}

void machine::report(std::function<void()> event) const {
  if (!attached_) return;
  attached_->reports.push_back(std::move(event));
  attached_->wake();
}

}  // namespace simulation
