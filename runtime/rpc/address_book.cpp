#include "rpc/address_book.hpp"

#include "support/log.hpp"

namespace cofab::rpc::detail {

void address_book::set(const std::vector<std::string>& addresses) {
  for (const std::string& address : addresses) (void)split_address(address);
  std::list<entry> before = std::exchange(entries_, {});
  for (const std::string& address : addresses) {
    if (const auto known = std::ranges::find(before, address, &entry::given); known != before.end()) {
      entries_.splice(entries_.end(), before, known);
      continue;
    }
    entry& added = entries_.emplace_back();
    added.given = address;
    added.parts = split_address(address);
    if (const auto numeric = numeric_address(added.parts)) {
      added.servers = {numeric->text()};
      added.is_name = false;
    }
  }
  plan();
}

void address_book::plan() noexcept {
  next_lookup_ = time_point::max();
  for (const entry& next : entries_) {
    if (next.is_name && !next.looking) next_lookup_ = std::min(next_lookup_, next.due);
  }
}

void address_book::doubt(const std::string& given) {
  const auto name = std::ranges::find(entries_, given, &entry::given);
  if (name == entries_.end() || !name->is_name || name->looking) return;
  name->due = std::min(name->due, name->asked + name->pauses.next());
  plan();
}

time_point address_book::unanswered_since() const noexcept {
  time_point latest = time_point::min();
  for (const entry& next : entries_) {
    if (next.looking && next.servers.empty() && !next.trouble) latest = std::max(latest, next.asked);
  }
  return latest;
}

void address_book::look_up_due(time_point now) {
  for (entry& next : entries_) {
    if (!next.is_name || next.looking || next.due > now) continue;
    next.asked = now;
    try {
      next.lookup.share(
          owner_, next.given, [parts = next.parts] { return std::any(resolve_address(parts)); },
          std::bind_front(&address_book::on_answer, this, std::ref(next)));
      next.looking = true;
    } catch (const std::system_error&) {  // No thread could be started.
      next.trouble = errc::out_of_resources;
      next.due = now + next.pauses.next();
    }
  }
  plan();
}

void address_book::on_answer(entry& name, const std::exception_ptr& failure, const std::any& result) {
  if (owner_.winding_down()) return;
  name.looking = false;
  try {
    if (failure) std::rethrow_exception(failure);
    std::vector<std::string> found;
    for (const socket_address& next : std::any_cast<const std::vector<socket_address>&>(result))
      found.push_back(next.text());
    std::ranges::sort(found);
    if (std::exchange(name.servers, found) != found) name.pauses = {};
    name.trouble = {};
    name.due = owner_.now() + interval_;
  } catch (const std::exception& cause) {
    log(log_level::debug, "a channel did not find {:?}: {}", name.given, cause.what());
    name.trouble = code_of(cause).value_or(errc::out_of_resources);
    name.due = owner_.now() + name.pauses.next();
  }
  plan();
  on_lookup_();
}

}  // namespace cofab::rpc::detail
