#include "fabric/poll_list.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <span>

#include "link/interfaces.hpp"

namespace cofab::detail::fabric {

poll_list::poll_list() : set_(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!set_) raise_errno("no epoll set could be made");
}

std::span<const pollfd> poll_list::fetch(fid& queue) {
  fi_wait_pollfd list{0, wanted_.size(), wanted_.data()};
  while (const int status = fi_control(&queue, FI_GETWAIT, &list)) {
    if (status != -FI_ETOOSMALL) return {};
    wanted_.resize(list.nfds);
    list.fd = wanted_.data();
  }
  return std::span(wanted_).first(list.nfds);
}

bool poll_list::follow(fid& queue) {
  const std::span<const pollfd> all = fetch(queue);
  if (all.empty()) return false;
  // The first fd is left out. It only tells other threads that the list has changed, and it stays readable until a
  // blocking read of the queue, which cofab never makes.
  const auto wanted = all.subspan(1);
  const auto same = [](const pollfd& a, const pollfd& b) { return a.fd == b.fd && a.events == b.events; };
  if (std::ranges::equal(members_, wanted, same)) return true;

  const auto holds = [&same](const auto& range, const pollfd& one) {
    return std::ranges::any_of(range, [&](const pollfd& other) { return same(one, other); });
  };
  for (const pollfd& old : members_) {
    if (!holds(wanted, old)) ::epoll_ctl(set_.get(), EPOLL_CTL_DEL, old.fd, nullptr);
  }
  bool complete = true;
  for (const pollfd& next : wanted) {
    epoll_event events{static_cast<std::uint32_t>(next.events), {}};  // poll and epoll use the same bits.
    if (!holds(members_, next) && ::epoll_ctl(set_.get(), EPOLL_CTL_ADD, next.fd, &events) != 0) complete = false;
  }
  members_.assign(wanted.begin(), wanted.end());
  if (!complete) clear();
  return complete;
}

void poll_list::clear() noexcept {
  for (const pollfd& old : members_) ::epoll_ctl(set_.get(), EPOLL_CTL_DEL, old.fd, nullptr);
  members_.clear();
}

}  // namespace cofab::detail::fabric
