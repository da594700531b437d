#pragma once

#include <deque>

#include "loop/remote_wake.hpp"
#include "mesh/byte_run.hpp"

namespace cofab::detail {

class runtime_core;

/// The receiving side of a relay. It exposes the memory a little ahead of the bytes, as places with keys of their own,
/// and revokes each once it is full. Those places have no owner, so destroying this cuts the sender off at once.
class landing {
 public:
  /// `on_revoked` is called from the loop, and may destroy this.
  landing(runtime_core& home, const byte_run& memory, std::function<void()> on_revoked);
  landing(const landing&) = delete;
  landing& operator=(const landing&) = delete;
  ~landing() { wake_->close(); }

  /// Where the next bytes are to go; null if enough places are open. Throws cofab::error.
  [[nodiscard]] remote_region open_place();
  /// Throws protocol::violation.
  void on_landed(std::size_t offset, std::size_t size);
  /// Returns whether every byte is here, and the sender reaches none of the memory.
  [[nodiscard]] bool settle() noexcept;

  [[nodiscard]] std::size_t landed() const noexcept { return landed_; }

 private:
  class revocation_watch;

  struct place {
    std::size_t offset;
    region_view exposed;
    bool is_buffer;  // It stands in for small regions, and its bytes are copied to them.
    std::shared_ptr<revocation_watch> revoking{};
  };

  [[nodiscard]] std::size_t small_bytes_ahead() const;
  [[nodiscard]] region_view expose_buffer(std::size_t size) const;
  [[nodiscard]] region_view expose(const region_view& part) const;
  void close_first_place();

  runtime_core& home_;
  const byte_run& memory_;
  std::shared_ptr<remote_wake> wake_;
  std::deque<place> open_;
  std::deque<place> closing_;
  std::size_t offered_ = 0;
  std::size_t landed_ = 0;
};

}  // namespace cofab::detail
