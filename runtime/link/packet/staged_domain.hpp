#pragma once

#include "memory/domain.hpp"

namespace cofab::detail {

/// The domain of staged links. Reads and writes cross those as records, so no NIC needs to know the memory.
class staged_domain final : public domain {
 public:
  staged_domain(std::string provider, std::string name) {
    traits_.provider = std::move(provider);
    traits_.name = std::move(name);
    traits_.target_moves_data = true;
  }

  std::unique_ptr<registration> register_memory(std::span<const std::byte> /*memory*/, usage /*purpose*/) override {
    return std::make_unique<registration>();
  }
};

}  // namespace cofab::detail
