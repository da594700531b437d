// The operations that end in a session, as the compiled runtime sees them.
#pragma once

#include <cofab/detail/handle.hpp>
#include <cofab/detail/operation.hpp>

namespace cofab::detail {

struct session_result : operation {
  handle made;
};

struct accept_operation : session_result {
  explicit accept_operation(handle from) noexcept : listener(std::move(from)) {}
  void start() noexcept;

  handle listener;
};

}  // namespace cofab::detail
