// What each of a mesh's operations carries. `start` is compiled in the runtime.
#pragma once

#include <vector>

#include <cofab/detail/connect_operations.hpp>
#include <cofab/mesh_event.hpp>

namespace cofab::detail {

struct mesh_operation : operation {
  explicit mesh_operation(handle of) noexcept : mesh(std::move(of)) {}

  handle mesh;
};

struct mesh_ready_operation : mesh_operation {
  using mesh_operation::mesh_operation;
  void start() noexcept;
};

struct mesh_close_operation : mesh_operation {
  using mesh_operation::mesh_operation;
  void start() noexcept;
};

struct mesh_peer_operation : mesh_operation {
  mesh_peer_operation(handle of, unsigned wanted) noexcept : mesh_operation(std::move(of)), rank(wanted) {}
  void start() noexcept;

  unsigned rank;
  handle made;
};

struct mesh_event_operation : mesh_operation {
  using signature = void(std::error_code, mesh_event);
  using mesh_operation::mesh_operation;
  void start() noexcept;
  std::tuple<std::error_code, mesh_event> take() noexcept { return {result, event}; }

  mesh_event event;
};

/// By itself, a barrier.
struct collective_operation : mesh_operation {
  using mesh_operation::mesh_operation;
  void start() noexcept;

  bool gathers = false;
  std::vector<std::byte> value;
  std::vector<std::vector<std::byte>> values;
};

struct gather_operation : collective_operation {
  using signature = void(std::error_code, std::vector<std::vector<std::byte>>);

  gather_operation(handle of, std::vector<std::byte> own) noexcept : collective_operation(std::move(of)) {
    gathers = true;
    value = std::move(own);
  }
  std::tuple<std::error_code, std::vector<std::vector<std::byte>>> take() noexcept {
    return {result, std::move(values)};
  }
};

}  // namespace cofab::detail
