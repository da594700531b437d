#pragma once

#include "fabric/discovery.hpp"
#include "memory/domain.hpp"

namespace cofab::detail::fabric {

/// An open domain. Whatever is made from it holds a pointer to it, so that it closes last.
class nic final : public domain, public std::enable_shared_from_this<nic> {
 public:
  /// Throws cofab::error.
  static std::shared_ptr<nic> open(const candidate& chosen);
  explicit nic(const candidate& chosen);

  std::unique_ptr<registration> register_memory(std::span<const std::byte> memory, usage purpose) override;

  [[nodiscard]] const candidate& about() const noexcept { return about_; }
  [[nodiscard]] const fi_info& info() const noexcept { return *about_.info; }
  [[nodiscard]] const quirks& row() const noexcept { return about_.row; }
  [[nodiscard]] fid_fabric* fabric() const noexcept { return fabric_.get(); }
  [[nodiscard]] fid_domain* handle() const noexcept { return domain_.get(); }

  [[nodiscard]] bool serves(const socket_address& local) const { return about_.serves(local); }
  /// Equal on two connectionless domains only if they can talk to each other.
  [[nodiscard]] std::string wire_name() const;

 private:
  [[nodiscard]] bool cache_is_on();
  void learn_atomics();
  void learn_gpu_reach();

  candidate about_;
  owned<fid_fabric> fabric_;
  owned<fid_domain> domain_;
};

}  // namespace cofab::detail::fabric
