#pragma once

#include <mutex>
#include <unordered_map>

#include "link/transport.hpp"

namespace cofab::detail {

/// The accepted sessions of a group that links may join, by their ids. Any thread may use it.
class session_directory : public std::enable_shared_from_this<session_directory> {
 public:
  class target {
   public:
    /// On its own thread. Nothing about the request has been checked.
    virtual void attach(std::unique_ptr<connection_request> request) noexcept = 0;

   protected:
    ~target() = default;
  };

  /// These two on the session's thread.
  void add(std::uint64_t id, loop& home, target& session) {
    const std::scoped_lock lock(mutex_);
    entries_.emplace(id, entry{home.shared_from_this(), &session});
  }
  void remove(std::uint64_t id) noexcept {
    const std::scoped_lock lock(mutex_);
    entries_.erase(id);
  }

  /// `here` is the caller's loop. A request that no session takes is rejected when it is destroyed.
  void route(std::uint64_t id, const loop& here, std::unique_ptr<connection_request> request) {
    const entry found = find(id);
    if (!found.session) return;
    if (found.home.get() == &here) return found.session->attach(std::move(request));
    const auto parcel = std::make_shared<std::unique_ptr<connection_request>>(std::move(request));
    found.home->post([self = shared_from_this(), id, there = found.home.get(), parcel] {
      self->route(id, *there, std::move(*parcel));
    });
  }

 private:
  struct entry {
    std::shared_ptr<loop> home;
    target* session = nullptr;
  };

  entry find(std::uint64_t id) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(id);
    return found == entries_.end() ? entry() : found->second;
  }

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, entry> entries_;
};

}  // namespace cofab::detail
