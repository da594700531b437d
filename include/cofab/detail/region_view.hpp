// A region without its Asio operations, which is all that the compiled runtime needs of one.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace cofab::detail {

class region_state;

struct region_view {
  std::shared_ptr<region_state> state;
  std::span<std::byte> bytes;
};

}  // namespace cofab::detail
