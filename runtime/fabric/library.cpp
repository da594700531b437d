#include "fabric/library.hpp"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <link.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <forward_list>
#include <mutex>
#include <utility>

#include "fabric/facts.hpp"
#include "fabric/provider_table.hpp"
#include "fabric/rdma_ports.hpp"
#include "support/log.hpp"
#include "support/shared_library.hpp"

namespace cofab::detail::fabric {
namespace {

constexpr const char* libfabric_name = "libfabric.so.1";
constexpr std::uint32_t oldest_libfabric = FI_VERSION(1, 17);

// What the copy calls in place of the C library's and rdma-core's functions.

thread_local std::optional<std::uint8_t> traffic_class;
thread_local const gpu_export* gpu_memory = nullptr;
thread_local bool shares_ports = false;
thread_local queue_signal* signal_being_made = nullptr;
thread_local queue_signal* signal_put_off = nullptr;

const char* own_setting(const char* name) noexcept {
  const std::string_view variable = name;
  // With the cache on, verbs gives every registration every right, and closing one does not end it.
  if (variable == "FI_MR_CACHE_MAX_COUNT") return "0";
  // Otherwise rxm over verbs posts a receive to a connection that it has just freed, if a message was still unread.
  if (variable == "FI_OFI_RXM_USE_SRX") return "1";
  if (variable == "FI_HMEM") return "system";  // Or it would start each GPU's library a second time.
  return std::getenv(name);                    // NOLINT(concurrency-mt-unsafe): only read
}

int set_no_variable(const char* /*name*/, const char* /*value*/, int /*overwrite*/) noexcept { return 0; }

int open_socket(int family, int type, int protocol) noexcept {
  const int made = ::socket(family, type | SOCK_CLOEXEC, protocol);
  if (const int on = 1; made >= 0 && shares_ports) ::setsockopt(made, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
  if (made < 0 || !traffic_class) return made;
  const int value = *traffic_class;
  ::setsockopt(made, IPPROTO_IP, IP_TOS, &value, sizeof value);
  if (family == AF_INET6) ::setsockopt(made, IPPROTO_IPV6, IPV6_TCLASS, &value, sizeof value);
  return made;
}

int open_socket_pair(int family, int type, int protocol, int* ends) noexcept {
  const int status = ::socketpair(family, type | SOCK_CLOEXEC, protocol, ends);
  if (status == 0 && signal_being_made) std::exchange(signal_being_made, nullptr)->fd = ends[1];
  return status;
}
ssize_t write_unless_put_off(int fd, const void* bytes, std::size_t size) {
  if (!signal_put_off || signal_put_off->fd != fd || size != 1) return ::write(fd, bytes, size);
  signal_put_off->is_owed = true;
  return 1;
}
int accept_socket(int listener, sockaddr* peer, socklen_t* size) {
  return ::accept4(listener, peer, size, SOCK_CLOEXEC);
}

thread_local bool has_received = false;

ssize_t note_received(ssize_t bytes) noexcept {
  if (bytes > 0) has_received = true;
  return bytes;
}
ssize_t receive(int socket, void* into, std::size_t room, int flags) {
  return note_received(::recv(socket, into, room, flags));
}
ssize_t receive_parts(int socket, msghdr* into, int flags) { return note_received(::recvmsg(socket, into, flags)); }

int open_epoll(int /*size_or_flags*/) noexcept { return ::epoll_create1(EPOLL_CLOEXEC); }

// 4.096 us, doubled this often. The longer is what InfiniBand has, and RoCE on older kernels. A shorter one would be
// ignored by some NICs, and a queue pair gives up after eight, so it would also let a briefer outage end a session.
constexpr std::uint8_t own_ack_timeout = 17;
constexpr std::uint8_t longest_usual_ack_timeout = 19;

void set_option(rdma_cm_id* id, int name, std::uint8_t value) noexcept {
  ::rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof value);
}

int open_rdma_id(rdma_event_channel* events, rdma_cm_id** made, void* context, rdma_port_space space) {
  if (const int status = ::rdma_create_id(events, made, context, space); status != 0) return status;
  if (traffic_class) set_option(*made, RDMA_OPTION_ID_TOS, *traffic_class);
  set_option(*made, RDMA_OPTION_ID_ACK_TIMEOUT, own_ack_timeout);
  return 0;
}

int accept_rdma_id(rdma_cm_id* id, rdma_conn_param* terms) {
  set_option(id, RDMA_OPTION_ID_ACK_TIMEOUT, own_ack_timeout);
  return ::rdma_accept(id, terms);
}

/// The file of a plug-in that a copy has passed over, though it holds a provider that cofab runs there.
thread_local std::string missed_plug_in;

// A plug-in is loaded once for the whole process, so the copy must not start it again, and could not change it.
void* find_symbol(void* handle, const char* name) {
  void* const found = ::dlsym(handle, name);
  if (!found || std::string_view(name) != "fi_prov_ini") return found;
  link_map* file = nullptr;
  ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&file));
  if (plug_in_serves_a_copy(std::filesystem::path(file->l_name).filename().native())) missed_plug_in = file->l_name;
  return nullptr;
}

// verbs lets whoever may write use atomics too, and those read.
ibv_mr* register_at(ibv_pd* domain, void* memory, std::size_t size, std::uint64_t address, unsigned rights) {
  if ((rights & IBV_ACCESS_REMOTE_READ) == 0 || gpu_memory) rights &= ~unsigned{IBV_ACCESS_REMOTE_ATOMIC};
  if (gpu_memory)
    return ::ibv_reg_dmabuf_mr(domain, gpu_memory->offset, size, address, gpu_memory->dmabuf.get(),
                               static_cast<int>(rights));
  return ::ibv_reg_mr_iova2(domain, memory, size, address, rights);
}
ibv_mr* register_in_place(ibv_pd* domain, void* memory, std::size_t size, unsigned rights) {
  return register_at(domain, memory, size, reinterpret_cast<std::uintptr_t>(memory), rights);
}

library functions_of(const shared_library& loaded) {
  return {loaded.find<decltype(::fi_getinfo)>("fi_getinfo"),   loaded.find<decltype(::fi_fabric)>("fi_fabric"),
          loaded.find<decltype(::fi_dupinfo)>("fi_dupinfo"),   loaded.find<decltype(::fi_freeinfo)>("fi_freeinfo"),
          loaded.find<decltype(::fi_strerror)>("fi_strerror"), loaded.find<decltype(::fi_tostr)>("fi_tostr"),
          loaded.find<decltype(::fi_version)>("fi_version")()};
}

/// Starts the providers. Throws if the copy must do without one that it is for.
library started(const library& copy) {
  fi_info* providers = nullptr;
  copy.getinfo(oldest_libfabric, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &providers);
  copy.freeinfo(providers);
  if (missed_plug_in.empty()) return copy;
  raise(errc::provider_unavailable, "the provider in {:?} is a plug-in", std::exchange(missed_plug_in, {}));
}

/// Takes a function that the program, or LD_PRELOAD, has put in front of libfabric's. Returns whether there was one.
template <class Function>
bool take_wrapper(Function*& function, const char* name) noexcept {
  auto* const first = reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
  return first && std::exchange(function, first) != first;
}

struct libfabric_file {
  shared_library loaded;
  std::string why_bundled;
};

// The host's comes first, since it may have providers and settings for the host's NICs. Only a wheel has another.
libfabric_file load_libfabric() {
  try {
    const shared_library hosts(libfabric_name, COFAB_LIBFABRIC_DIRECTORY);
    const std::uint32_t version = hosts.find<decltype(::fi_version)>("fi_version")();
    if (version >= oldest_libfabric) return {hosts, {}};
    raise(errc::provider_unavailable, "{} is libfabric {}.{}, and cofab needs {}.{} or newer", hosts.path(),
          FI_MAJOR(version), FI_MINOR(version), FI_MAJOR(oldest_libfabric), FI_MINOR(oldest_libfabric));
  } catch (const error& failure) {
    if (std::string_view(COFAB_BUNDLED_LIBFABRIC).empty()) throw;
    return {shared_library(COFAB_BUNDLED_LIBFABRIC, {}), failure.what()};
  }
}

class libraries {
 public:
  static libraries& of_process() {
    static auto& only = *new libraries;  // A static runtime uses it at exit.
    return only;
  }

  [[nodiscard]] const library& shared() const noexcept { return shared_; }
  [[nodiscard]] const libfabric_file& file() const noexcept { return file_; }
  [[nodiscard]] bool inherited() const noexcept { return loaded_by_ != ::getpid(); }

  const library& own() {
    const std::scoped_lock lock(mutex_);
    if (!own_) take_copy(rdma_addresses());
    return *own_;
  }

  std::string why_no_copy() {
    const std::scoped_lock lock(mutex_);
    return why_no_copy_;
  }

  void refresh() {
    const std::scoped_lock lock(mutex_);
    if (inherited() || own_ == &shared_) return;
    std::set<std::string> now = rdma_addresses();
    if (!own_ || !std::ranges::includes(known_, now)) take_copy(std::move(now));
  }

 private:
  libraries() {
    if (!file_.why_bundled.empty()) return;  // Any other functions of these names belong to another libfabric.
    const bool wraps_getinfo = take_wrapper(shared_.getinfo, "fi_getinfo");
    if (!take_wrapper(shared_.fabric, "fi_fabric") && !wraps_getinfo) return;
    ::dlopen(libfabric_name, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);  // A wrapper looks for the real one there.
    own_ = &shared_;
    why_no_copy_ = "the program, or LD_PRELOAD, wraps its functions";
  }

  void take_copy(std::set<std::string> addresses) {
    using entry = shared_library::replacement;
    const std::array replacements{entry{"getenv", &own_setting},
                                  entry{"setenv", &set_no_variable},
                                  entry{"write", &write_unless_put_off},
                                  entry{"recv", &receive},
                                  entry{"recvmsg", &receive_parts},
                                  entry{"socket", &open_socket},
                                  entry{"socketpair", &open_socket_pair},
                                  entry{"accept", &accept_socket},
                                  entry{"epoll_create", &open_epoll},
                                  entry{"epoll_create1", &open_epoll},
                                  entry{"rdma_create_id", &open_rdma_id},
                                  entry{"ibv_reg_mr", &register_in_place},
                                  entry{"ibv_reg_mr_iova2", &register_at},
                                  entry{"rdma_accept", &accept_rdma_id},
                                  entry{"dlsym", &find_symbol}};
    known_ = std::move(addresses);
    try {
      own_ = &copies_.emplace_front(started(functions_of(file_.loaded.copy(replacements))));
    } catch (const error& failure) {
      log(log_level::info, "libfabric is shared with the rest of the process, as no copy can be made: {}",
          failure.what());
      if (own_) return;
      own_ = &shared_;
      why_no_copy_ = failure.what();
    }
  }

  const pid_t loaded_by_ = ::getpid();
  libfabric_file file_ = load_libfabric();
  library shared_ = functions_of(file_.loaded);
  std::mutex mutex_;
  std::forward_list<library> copies_;
  const library* own_ = nullptr;
  std::string why_no_copy_;
  std::set<std::string> known_;
};

}  // namespace

const library& libfabric() { return libraries::of_process().shared(); }

const library& libfabric_for(std::string_view provider) {
  return runs_in_a_copy(provider) ? libraries::of_process().own() : libfabric();
}

libfabric_origin origin_of_libfabric() {
  const libfabric_file& file = libraries::of_process().file();
  return {std::filesystem::path(file.loaded.path()).lexically_normal(), file.why_bundled};
}

std::string why_no_copy() { return libraries::of_process().why_no_copy(); }

std::chrono::nanoseconds ack_timeout() {
  return std::chrono::nanoseconds(4096) * (1 << (why_no_copy().empty() ? own_ack_timeout : longest_usual_ack_timeout));
}

bool a_copy_has_received() noexcept { return std::exchange(has_received, false); }

void look_for_new_devices() { libraries::of_process().refresh(); }
bool devices_are_inherited() { return libraries::of_process().inherited(); }

scoped_dmabuf::scoped_dmabuf(const gpu_export* exported) noexcept { gpu_memory = exported; }
scoped_dmabuf::~scoped_dmabuf() { gpu_memory = nullptr; }

queue_signal::opening::opening(queue_signal* of) noexcept { signal_being_made = of; }
queue_signal::opening::~opening() { signal_being_made = nullptr; }

queue_signal::reading::reading(queue_signal& of) noexcept { signal_put_off = &of; }
queue_signal::reading::~reading() { signal_put_off = nullptr; }

bool queue_signal::settle() noexcept {
  if (is_owed && ::write(fd, "", 1) == 1) is_owed = false;
  return !is_owed;
}

scoped_port_sharing::scoped_port_sharing() noexcept { shares_ports = true; }
scoped_port_sharing::~scoped_port_sharing() { shares_ports = false; }

scoped_traffic_class::scoped_traffic_class(std::optional<std::uint8_t> value) noexcept { traffic_class = value; }
scoped_traffic_class::~scoped_traffic_class() { traffic_class.reset(); }

}  // namespace cofab::detail::fabric
