#include "simulation/machine.hpp"

#include "link/packet/staged_link.hpp"
#include "simulation/simulated_gpu.hpp"
#include "simulation/simulated_link.hpp"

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

class simulated_pairs final : public detail::queue_pair_transport {
 public:
  simulated_pairs(detail::loop& owner, std::shared_ptr<detail::registry> memory, std::shared_ptr<machine> on)
      : queue_pair_transport(owner, std::move(memory)), machine_(std::move(on)) {}

  std::unique_ptr<detail::listening_point> listen(const detail::socket_address& address,
                                                  detail::request_handler on_request) override {
    const std::uint16_t port = address.port() != 0 ? address.port() : ++last_port_;
    machine_->listeners[port] = std::move(on_request);
    auto point = std::make_unique<listening>([on = machine_, port] { on->listeners.erase(port); });
    point->bound = *detail::numeric_address({"0.0.0.0", port});  // Whatever was asked for, it serves every path.
    return point;
  }

  std::uint32_t nic_of(const detail::connection_request& request) override { return simulation::nic_of(request); }

  std::unique_ptr<detail::queue_pair> accept_pair(std::unique_ptr<detail::connection_request>& request) override {
    return pair_over(std::make_unique<connection>(std::move(request)));
  }

  std::unique_ptr<detail::queue_pair> dial_pair(const detail::dial_request& wanted) override {
    require(!wanted.source.valid() || wanted.source.same_subnet(wanted.peer, 24),
            "an address was dialled from another subnet");
    return pair_over(std::make_unique<connection>(machine_, wanted.peer));
  }

 private:
  std::uint16_t last_port_ = 100;
  std::shared_ptr<machine> machine_;
};

}  // namespace

class machine::transport final : public detail::transport, public detail::poller {
 public:
  using frames = detail::link_ptr<detail::frame_link>;
  using rail = detail::link_ptr<detail::rail_link>;

  transport(detail::loop& owner, std::shared_ptr<detail::registry> memory, std::shared_ptr<machine> on)
      : poller(owner, {}), machine_(std::move(on)), pairs_(owner, std::move(memory), machine_) {
    machine_->attached_ = this;
  }
  ~transport() override { machine_->attached_ = nullptr; }

  std::unique_ptr<detail::listening_point> listen(const detail::socket_address& address,
                                                  detail::request_handler on_request) override {
    return pairs_.listen(address, std::move(on_request));
  }

  frames accept(std::unique_ptr<detail::connection_request>& request) override {
    return machine_->staged_ ? stage(std::make_unique<connection>(std::move(request))) : pairs_.accept(request);
  }
  frames dial(const detail::dial_request& wanted) override {
    return machine_->staged_ ? stage(std::make_unique<connection>(machine_, wanted.peer)) : pairs_.dial(wanted);
  }

  rail accept_rail(std::unique_ptr<detail::connection_request>& request, detail::rail_frames size) override {
    return pairs_.accept_rail(request, size);
  }
  rail dial_rail(const detail::dial_request& wanted, detail::rail_frames size) override {
    return machine_->staged_ ? detail::transport::dial_rail(wanted, size) : pairs_.dial_rail(wanted, size);
  }

  std::vector<detail::nic_address> addresses() override {
    std::vector<detail::nic_address> all;
    all.reserve(current().paths);
    for (std::size_t path = 0; path < current().paths; ++path)
      all.push_back(
          {{.name = std::to_string(path), .address = socket_of(machine_->index, path, 0), .prefix = 24}, nic_of(path)});
    return all;
  }

  std::deque<std::function<void()>> reports;

 private:
  // A script may give it several paths, which takes the promise of rails. None ever opens.
  frames stage(std::unique_ptr<connection> made) {
    return detail::make_link<detail::staged_link>(owner(), path_over(std::move(made)), machine_->staged_,
                                                  current().paths > 1 ? std::optional(0U) : std::nullopt);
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

class machine::nic_domain final : public detail::domain {
 public:
  nic_domain(std::shared_ptr<machine> of, std::uint32_t nic) : machine_(std::move(of)), nic_(nic) {
    traits_ = current().traits;
    traits_.pci_path = pci_path_of_nic(nic);
  }

  std::unique_ptr<detail::registration> register_memory(std::span<const std::byte> memory,
                                                        detail::usage purpose) override {
    world& w = current();
    require(is_gpu_address(memory.data()) == (purpose.exported != nullptr), "GPU memory was registered as the host's");
    if (w.faulty && w.one_in(w.registration_failure_odds)) throw std::system_error(ENOMEM, std::generic_category());
    // As on mlx5, the last key to be freed is the first to be given again.
    const bool recycled = traits_.keys_recycle && !machine_->freed_keys_[nic_].empty();
    const std::uint64_t number = ++machine_->last_key_;
    const std::uint64_t key = recycled ? machine_->freed_keys_[nic_].back() : number;
    if (recycled) machine_->freed_keys_[nic_].pop_back();
    auto made = std::make_unique<with_cleanup<detail::registration>>([on = machine_, nic = nic_, key, number] {
      on->place_writes(nullptr);
      on->keys_.erase(key);
      on->local_keys_.erase(number);
      on->freed_keys_[nic].push_back(key);
      --current().open_registrations;
    });
    ++w.open_registrations;
    made->key = key;
    made->local_key = reinterpret_cast<void*>(number);
    made->base = traits_.registers_local_memory ? reinterpret_cast<std::uintptr_t>(memory.data()) : 0;
    purpose.remote_write |= purpose.read_sink && traits_.read_sink_is_writable;
    machine_->local_keys_[number] = machine_->keys_[key] = {nic_, behind(memory), purpose, made->base};
    return made;
  }

 private:
  std::shared_ptr<machine> machine_;
  std::uint32_t nic_;
};

machine::machine(std::size_t number) : index(number) {
  const world& w = current();
  if (w.connectionless) staged_ = std::make_shared<detail::staged_domain>(w.traits.provider, w.traits.name);
}

detail::socket_address machine::socket_of(std::size_t number, std::size_t path, std::uint16_t port) {
  const sockaddr_in raw{
      AF_INET, htons(port), {htonl(static_cast<std::uint32_t>(INADDR_LOOPBACK + (path << 8U) + number))}, {}};
  return detail::socket_address(&raw);
}

std::string machine::address_of(std::size_t number, std::uint16_t port) { return socket_of(number, 0, port).text(); }

std::shared_ptr<machine> machine::numbered(std::size_t number) {
  auto found = machines.at(number).lock();
  return found && found->attached_ ? found : nullptr;
}

void machine::power_on() { machines.at(index) = weak_from_this(); }

std::vector<std::shared_ptr<detail::domain>> machine::domains() const {
  if (staged_) return {staged_};
  std::vector<std::shared_ptr<detail::domain>> all;
  while (all.size() <= nic_of(current().paths - 1))
    all.push_back(std::make_shared<nic_domain>(std::const_pointer_cast<machine>(shared_from_this()), all.size()));
  return all;
}

std::unique_ptr<detail::transport> machine::attach(detail::loop& owner, std::shared_ptr<detail::registry> memory,
                                                   std::size_t /*member*/) {
  return std::make_unique<transport>(owner, std::move(memory), shared_from_this());
}

std::optional<std::span<std::byte>> machine::resolve(std::uint32_t nic, const remote_span& named, bool writing) const {
  const auto found = keys_.find(named.key);
  if (found == keys_.end()) return std::nullopt;
  const registered& entry = found->second;
  require(entry.nic == nic, "a post had the key of another NIC");
  const std::uint64_t offset = named.address - entry.base;
  const bool allowed = offset <= entry.memory.size() && named.size <= entry.memory.size() - offset &&
                       (writing ? entry.purpose.remote_write : entry.purpose.remote_read);
  require(allowed || current().traits.keys_recycle, "an access that the descriptor forbids was posted");
  if (!allowed) return std::nullopt;
  return entry.memory.subspan(offset, named.size);
}

void machine::use(std::uint32_t nic, const local_span& memory, bool detail::usage::* purpose) const {
  current().touch({memory.data, memory.size}, false);
  if (!current().traits.registers_local_memory) return;
  const auto found = local_keys_.find(reinterpret_cast<std::uintptr_t>(memory.local_key));
  require(found != local_keys_.end(), "a registration was closed under a post in flight");
  const registered& entry = found->second;
  require(entry.nic == nic && memory.data >= entry.memory.data() &&
              memory.data + memory.size <= entry.memory.data() + entry.memory.size() &&
              (!purpose || entry.purpose.*purpose),
          "a post used the wrong registration");
}

void machine::place_later(const endpoint& through, std::span<std::byte> target, std::vector<std::byte> data) {
  world& w = current();
  unplaced_.push_back({++last_write_, &through, target, std::move(data)});
  w.after(w.one_in(4) ? w.up_to(duration(20ms)) : w.latency(),
          [self = shared_from_this(), on = &through, number = last_write_] { self->place_writes(on, number); });
}

void machine::place_writes(const endpoint* through, std::uint64_t up_to) {
  std::erase_if(unplaced_, [&](const unplaced_write& next) {
    if ((through && next.through != through) || next.number > up_to) return false;
    current().touch(next.target, true);
    std::ranges::copy(next.data, next.target.begin());
    return true;
  });
}

void machine::let_loop_obey() const {
  if (attached_) const detail::access_gate::pass touching(attached_->owner().gate);
}

void machine::report(std::function<void()> event) const {
  if (!attached_) return;
  attached_->reports.push_back(std::move(event));
  attached_->wake();
}

}  // namespace simulation
