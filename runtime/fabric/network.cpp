#include "fabric/network.hpp"

#include <sodium.h>
#include <unistd.h>

#include <atomic>

#include "fabric/connected_transport.hpp"
#include "fabric/connectionless_network.hpp"
#include "support/log.hpp"
#include "support/standard_streams.hpp"

namespace cofab::detail::fabric {
namespace {

class connected_network final : public network {
 public:
  connected_network(const settings& config, const std::vector<candidate>& found, std::size_t members)
      : config_(config), per_member_(members) {
    for (const candidate& chosen : found) {
      const std::size_t first = nics_.size();
      const std::size_t count = domains_for_threads(chosen.row, members, found.size());
      while (nics_.size() < first + count) nics_.push_back(nic::open(chosen));
      for (std::size_t member = 0; member < members; ++member) {
        const std::size_t index = first + (member % count);
        per_member_[member].push_back({nics_[index], static_cast<std::uint32_t>(index)});
      }
      log(log_level::debug, "opened the domain {} of the provider {}", nics_.back()->traits().name,
          nics_.back()->traits().provider);
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<domain>> domains() const override { return {nics_.begin(), nics_.end()}; }

  std::unique_ptr<transport> attach(loop& owner, std::shared_ptr<registry> memory, std::size_t member) override {
    return std::make_unique<connected_transport>(owner, std::move(memory), per_member_[member], config_);
  }

 private:
  settings config_;
  std::vector<std::shared_ptr<nic>> nics_;
  std::vector<std::vector<numbered_nic>> per_member_;
};

/// A fork while a thread is in here leaves the child with locks that nobody will release.
class network_opening {
 public:
  network_opening() {
    const pid_t last = process.exchange(::getpid());
    if (last != ::getpid() && count != 0) {
      process = last;
      raise(errc::process_changed,
            "this process was forked while another thread was making a runtime, so libfabric cannot be used in it: "
            "fork before or after that");
    }
    ++count;
  }
  network_opening(const network_opening&) = delete;
  network_opening& operator=(const network_opening&) = delete;
  ~network_opening() { --count; }

 private:
  static inline std::atomic<pid_t> process = 0;
  static inline std::atomic<unsigned> count = 0;
};

void refuse_what_would_be_lost(const settings& config, const candidate& chosen) {
  const std::string_view provider = chosen.info->fabric_attr->prov_name;
  const bool sets_class = config.traffic_class && !config.ring_only();
  if (sets_class && (chosen.connectionless() || !runs_in_a_copy(provider))) {
    raise(errc::not_supported,
          "traffic_class is set, and only connected endpoints of tcp and verbs can have one: unset it");
  }
  const std::string cause = why_no_copy();
  if (cause.empty()) return;
  const auto refuse = [&cause](std::string_view what, std::string_view remedy) {
    raise(errc::not_supported, "{} needs a copy of libfabric, and none can be made, as {}: mend that, or {}", what,
          cause, remedy);
  };
  if (sets_class) refuse("traffic_class", "leave it unset");
  if (chosen.row.opens_sockets_unseen)
    refuse("keeping a connectionless endpoint's sockets from other programs", "use tcp's connected endpoints");
  if (const char* const variable = chosen.row.needed_switch) {
    const char* const value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): only read
    if (!value || std::string_view(value) != "1")
      refuse(provider, fmt::format("start the process with {}=1", variable));
  }
}

}  // namespace

std::shared_ptr<network> open_network(const settings& config, std::size_t members) {
  const network_opening in_progress;
  if (sodium_init() < 0) raise(errc::out_of_resources, "libsodium could not start");
  fill_standard_fds();
  log(log_level::debug, "looking for NICs");
  std::vector<candidate> found = discover(config);
  for (const candidate& next : found) refuse_what_would_be_lost(config, next);
  if (found.front().connectionless()) return open_connectionless(config, std::move(found), members);
  return std::make_shared<connected_network>(config, found, members);
}

}  // namespace cofab::detail::fabric
