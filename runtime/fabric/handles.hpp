// Owning handles for libfabric's objects, and its errors as ours.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <memory>
#include <string_view>
#include <vector>

#include "fabric/library.hpp"
#include "link/address.hpp"
#include "support/process_origin.hpp"

namespace cofab::detail::fabric {

struct closer {
  void operator()(auto* object) const noexcept {
    if (!made_in.inherited()) fi_close(&object->fid);
  }

  process_origin made_in;
};
template <class T>
using owned = std::unique_ptr<T, closer>;

struct info_freer {
  void operator()(fi_info* info) const noexcept { libfabric().freeinfo(info); }
};
using info_ptr = std::unique_ptr<fi_info, info_freer>;

/// As in "-111 (Connection refused)", for a code of either sign.
std::string describe_failure(long code);

/// Tells a queue that fails for good from one that reports an error now and then.
class failure_streak {
 public:
  /// Takes the result of each call.
  bool lasts(long status) noexcept {
    length_ = status < 0 && status != -FI_EAGAIN ? length_ + 1 : 0;
    return length_ >= 16;
  }

 private:
  unsigned length_ = 0;
};

/// For a queue or a post that the provider refuses for good.
std::error_code classify_refusal(long status) noexcept;

/// Throws cofab::error if `status` is one.
void check(long status, std::string_view call);

/// Sets FD_CLOEXEC on the fds that libfabric opens while this lives. It does nothing if cofab has its private copy of
/// libfabric, which opens them that way.
class scoped_close_on_exec {
 public:
  scoped_close_on_exec();
  scoped_close_on_exec(const scoped_close_on_exec&) = delete;
  scoped_close_on_exec& operator=(const scoped_close_on_exec&) = delete;
  ~scoped_close_on_exec();

 private:
  std::vector<int> next_numbers_;
};

/// Calls `open(T**)` and owns what it made.
template <class T>
owned<T> open(std::string_view call, auto open_into) {
  T* raw = nullptr;
  const scoped_close_on_exec in_scope;
  check(open_into(&raw), call);
  return owned<T>(raw);
}

owned<fid_fabric> open_fabric(const fi_info& info);

info_ptr duplicate(const fi_info& info);

/// A copy with these addresses; one that is not valid is left out.
info_ptr with_addresses(const fi_info& info, const socket_address& source, const socket_address& destination);

socket_address name_of(fid& endpoint) noexcept;

/// The source address; not valid unless the provider runs over IP.
socket_address socket_address_of(const fi_info& info) noexcept;

/// The fd of a queue that was opened with FI_WAIT_FD.
int wait_fd_of(fid& queue);

}  // namespace cofab::detail::fabric
