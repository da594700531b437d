// Protection domains, and the registrations and address handles that are in them.
#include <infiniband/efadv.h>

#include <cstring>

#include "devices.hpp"
#include "host.hpp"

#undef ibv_reg_mr

using namespace efa_stand_in;

ibv_pd* ibv_alloc_pd(ibv_context* context) { return std::make_unique<ibv_pd>(context, 0).release(); }

int ibv_dealloc_pd(ibv_pd* pd) {
  const std::unique_ptr<ibv_pd> closed(pd);
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, unsigned access) {
  ibv_mr* made = nullptr;
  locked([&](host& here) {
    const bool remote = (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) != 0;
    if (iova != reinterpret_cast<std::uintptr_t>(addr) || (remote && !has_rdma()))
      throw std::system_error(EOPNOTSUPP, std::generic_category());
    made = &here.keys.add(*pd, addr, length, access);
  });
  return made;
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, std::size_t length, int access) {
  return ibv_reg_mr_iova2(pd, addr, length, reinterpret_cast<std::uintptr_t>(addr), static_cast<unsigned>(access));
}

int ibv_dereg_mr(ibv_mr* mr) {
  return locked([mr](host& here) { here.keys.remove(*mr); });
}

// An address handle's number is the device that it leads to.
ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  ibv_ah* made = nullptr;
  locked([&](host& here) {
    const std::optional<unsigned> device = device_at(attr->grh.dgid);
    if (!device) throw std::system_error(EINVAL, std::generic_category());
    made = std::make_unique<ibv_ah>(pd->context, pd, *device).release();
    here.address_handles.emplace(std::pair(pd, *device), made);
  });
  return made;
}

int ibv_destroy_ah(ibv_ah* ah) {
  const std::unique_ptr<ibv_ah> closed(ah);
  return locked([ah](host& here) {
    std::erase_if(here.address_handles, [ah](const auto& entry) { return entry.second == ah; });
  });
}

int efadv_query_ah(ibv_ah* ibvah, efadv_ah_attr* attr, std::uint32_t inlen) {
  std::memset(attr, 0, inlen);
  attr->ahn = static_cast<std::uint16_t>(ibvah->handle);
  return 0;
}
