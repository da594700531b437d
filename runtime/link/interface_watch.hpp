#pragma once

#include <span>

#include "link/interfaces.hpp"
#include "loop/loop.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail {

/// Tells its observers as soon as the kernel reports a change to an interface or an address.
class interface_watch final : poller {
 public:
  class observer : public list_node {
   public:
    /// It must not remove an observer.
    virtual void on_interfaces(std::span<const interface_address> now) noexcept = 0;

   protected:
    ~observer() = default;
  };

  /// Throws cofab::error.
  explicit interface_watch(loop& owner);
  ~interface_watch() override { unwatch(); }

  /// The one that `known` points to, made if need be.
  static std::shared_ptr<interface_watch> shared(std::weak_ptr<interface_watch>& known, loop& owner) {
    std::shared_ptr<interface_watch> found = known.lock();
    if (!found) known = found = std::make_shared<interface_watch>(owner);
    return found;
  }

  void add(observer& next) noexcept { observers_.push_back(next); }

 private:
  bool poll() override;
  bool may_sleep() override { return true; }

  unique_fd socket_;
  list<observer> observers_;
};

}  // namespace cofab::detail
