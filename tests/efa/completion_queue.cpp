#include "completion_queue.hpp"

#include <sys/eventfd.h>

#include "devices.hpp"
#include "queue_pair.hpp"

namespace efa_stand_in {
namespace {

struct channel_of_one_queue : ibv_comp_channel {
  cofab::detail::unique_fd events{::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)};
  ibv_cq_ex* queue = nullptr;
};

}  // namespace

completion_queue::completion_queue(ibv_context& device, const ibv_cq_init_attr_ex& wanted)
    : ibv_cq_ex{}, vendor_view{} {
  context = &device;
  channel = wanted.channel;
  cq_context = wanted.cq_context;
  cqe = static_cast<int>(wanted.cqe);
  if (channel) static_cast<channel_of_one_queue*>(channel)->queue = this;

  start_poll = [](ibv_cq_ex* self, ibv_poll_cq_attr* /*options*/) { return of(self).take_next(true); };
  next_poll = [](ibv_cq_ex* self) { return of(self).take_next(false); };
  end_poll = [](ibv_cq_ex* /*self*/) {};
  read_opcode = [](ibv_cq_ex* self) { return of(self).current_.opcode; };
  read_vendor_err = [](ibv_cq_ex* self) { return static_cast<std::uint32_t>(of(self).current_.outcome); };
  read_byte_len = [](ibv_cq_ex* self) { return of(self).current_.size; };
  read_qp_num = [](ibv_cq_ex* self) { return of(self).current_.queue_pair; };
  read_src_qp = [](ibv_cq_ex* self) { return of(self).current_.from_queue_pair; };
  read_wc_flags = [](ibv_cq_ex* /*self*/) { return 0U; };
  read_slid = [](ibv_cq_ex* self) { return of(self).current_.knows_sender ? of(self).current_.from_device : 0xffffU; };
  wc_read_sgid = [](efadv_cq* self, ibv_gid* out) {
    const completion& current = static_cast<completion_queue*>(self)->current_;
    *out = gid_of(current.from_device);
    return current.knows_sender ? -ENOENT : 0;
  };
}

int completion_queue::take_next(bool after_progress) {
  const std::scoped_lock lock(host::get().mutex);
  if (after_progress) {
    for (queue_pair* const user : users) user->progress();
  }
  if (waiting_.empty()) return ENOENT;
  current_ = waiting_.front();
  waiting_.pop_front();
  wr_id = current_.id;
  status = current_.outcome == efa_stand_in::status::ok ? IBV_WC_SUCCESS : IBV_WC_GENERAL_ERR;
  return 0;
}

int completion_queue::arm(ibv_cq* queue, int /*solicited_only*/) {
  return locked([&self = of(queue)](host& /*here*/) {
    self.armed_ = true;
    for (queue_pair* const user : self.users) user->ring_for_packets();
  });
}

void completion_queue::notify() noexcept {
  if (std::exchange(armed_, false) && channel) ::eventfd_write(channel->fd, 1);
}

void completion_queue::forget(queue_pair& closed, std::uint32_t number) {
  users.erase(&closed);
  std::erase_if(waiting_, [number](const completion& next) { return next.queue_pair == number; });
}

}  // namespace efa_stand_in

using namespace efa_stand_in;

ibv_cq_ex* efadv_create_cq(ibv_context* ibvctx, ibv_cq_init_attr_ex* attr_ex, efadv_cq_init_attr* /*efa_attr*/,
                           std::uint32_t /*inlen*/) {
  ibv_cq_ex* made = nullptr;
  locked([&](host& /*here*/) { made = std::make_unique<completion_queue>(*ibvctx, *attr_ex).release(); });
  return made;
}

efadv_cq* efadv_cq_from_ibv_cq_ex(ibv_cq_ex* ibvcqx) { return &completion_queue::of(ibvcqx); }

// The provider would write to the device's rings itself if it were told where they are.
extern "C" int efadv_query_cq(ibv_cq* /*queue*/, void* /*attributes*/, std::uint32_t /*size*/) { return EOPNOTSUPP; }

int ibv_destroy_cq(ibv_cq* cq) {
  return locked([cq](host& /*here*/) {
    if (!completion_queue::of(cq).users.empty()) throw std::system_error(EBUSY, std::generic_category());
    const std::unique_ptr<completion_queue> closed(&completion_queue::of(cq));
  });
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  auto made = std::make_unique<channel_of_one_queue>();
  made->context = context;
  made->fd = made->events.get();
  return made->fd < 0 ? nullptr : made.release();
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const std::unique_ptr<channel_of_one_queue> closed(static_cast<channel_of_one_queue*>(channel));
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  eventfd_t one = 0;
  if (::eventfd_read(channel->fd, &one) != 0) return -1;
  *cq = ibv_cq_ex_to_cq(static_cast<channel_of_one_queue*>(channel)->queue);
  *cq_context = (*cq)->cq_context;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* /*cq*/, unsigned /*nevents*/) {}
