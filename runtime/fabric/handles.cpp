#include "fabric/handles.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/eventfd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "link/interfaces.hpp"
#include "support/log.hpp"
#include "support/settings.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail::fabric {
namespace {

// fi_freeinfo frees addresses with free().
void replace(void*& field, std::size_t& length, const socket_address& address) {
  std::free(std::exchange(field, nullptr));
  length = 0;
  if (!address.valid()) return;
  field = std::malloc(address.size());
  if (!field) throw std::bad_alloc();
  length = address.size();
  std::memcpy(field, address.data(), length);
}

}  // namespace

std::string describe_failure(long code) {
  return fmt::format("{} ({})", -std::abs(code), libfabric().strerror(static_cast<int>(std::abs(code))));
}

// The kernel refuses commands on an RDMA fd once the process's credentials are not those that opened it.
std::error_code classify_refusal(long status) noexcept {
  return status == -FI_EACCES ? errc::process_changed : errc::fabric_failure;
}

void check(long status, std::string_view call) {
  if (status >= 0) return;
  // Some providers turn a lack of fds into a plain I/O error.
  const int code = status == -FI_EIO && (errno == EMFILE || errno == ENFILE) ? errno : static_cast<int>(-status);
  const std::error_code ours = classify_errno(code);
  const std::vector<std::string_view> suspects = variables_starting_with("FI_");
  if (ours == errc::fabric_failure && !suspects.empty())
    raise(errc::fabric_failure, "{} failed with {}; try without the variables {}", call, describe_failure(code),
          suspects);
  throw error(ours, fmt::format("{} failed with {}; {}", call, describe_failure(code), ours.message()));
}

// libfabric does not say which fds it opens. The kernel gives out the lowest numbers that are free, so opening and
// closing some of our own tells which numbers come next.
scoped_close_on_exec::scoped_close_on_exec() {
  if (why_no_copy().empty()) return;
  std::array<unique_fd, 16> taken;
  for (unique_fd& next : taken) {
    next = unique_fd(::eventfd(0, EFD_CLOEXEC));
    if (next) next_numbers_.push_back(next.get());
  }
}

scoped_close_on_exec::~scoped_close_on_exec() {
  for (const int number : next_numbers_) ::fcntl(number, F_SETFD, FD_CLOEXEC);
}

owned<fid_fabric> open_fabric(const fi_info& info) {
  const library& in = libfabric_for(info.fabric_attr->prov_name);
  return open<fid_fabric>("fi_fabric", [&](auto out) { return in.fabric(info.fabric_attr, out, nullptr); });
}

info_ptr duplicate(const fi_info& info) {
  info_ptr copy(libfabric().dupinfo(&info));
  if (!copy) throw std::bad_alloc();
  return copy;
}

info_ptr with_addresses(const fi_info& info, const socket_address& source, const socket_address& destination) {
  info_ptr copy = duplicate(info);
  copy->addr_format = (source.valid() ? source : destination).family() == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;
  replace(copy->src_addr, copy->src_addrlen, source);
  replace(copy->dest_addr, copy->dest_addrlen, destination);
  return copy;
}

socket_address name_of(fid& endpoint) noexcept {
  sockaddr_storage storage{};
  std::size_t size = sizeof storage;
  return fi_getname(&endpoint, &storage, &size) == 0 ? socket_address(&storage) : socket_address();
}

socket_address socket_address_of(const fi_info& info) noexcept {
  const bool is_ip = info.addr_format == FI_SOCKADDR_IN || info.addr_format == FI_SOCKADDR_IN6;
  return socket_address(is_ip ? info.src_addr : nullptr);
}

int wait_fd_of(fid& queue) {
  int fd = -1;
  check(fi_control(&queue, FI_GETWAIT, &fd), "fi_control(FI_GETWAIT)");
  return fd;
}

}  // namespace cofab::detail::fabric
