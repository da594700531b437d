// What each of a mesh's operations carries. `start` is compiled in the runtime.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include <cofab/detail/connect_operations.hpp>
#include <cofab/mesh_event.hpp>
#include <cofab/region.hpp>

namespace cofab::detail {

class broadcast_part;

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

/// What a round is for. The numbers are the wire's.
enum class round_kind : std::uint8_t { barrier, all_gather, broadcast, broadcast_end };

/// By itself, a barrier.
struct collective_operation : mesh_operation {
  using mesh_operation::mesh_operation;
  void start() noexcept;

  round_kind kind = round_kind::barrier;
  std::vector<std::byte> value;
  std::vector<std::vector<std::byte>> values;
  std::string cause;  // Of a failure, in words.
};

struct gather_operation : collective_operation {
  using signature = void(std::error_code, std::vector<std::vector<std::byte>>);

  gather_operation(handle of, std::vector<std::byte> own) noexcept : collective_operation(std::move(of)) {
    kind = round_kind::all_gather;
    value = std::move(own);
  }
  std::tuple<std::error_code, std::vector<std::vector<std::byte>>> take() noexcept {
    return {result, std::move(values)};
  }
};

struct broadcast_operation : collective_operation {
  using signature = void(std::exception_ptr);

  broadcast_operation(handle of, unsigned from, std::vector<region> memory,
                      std::optional<std::size_t> unwritable = {}) noexcept
      : collective_operation(std::move(of)), root(from), regions(std::move(memory)), read_only(unwritable) {
    kind = round_kind::broadcast;
  }
  void start() noexcept;
  std::tuple<std::exception_ptr> take() noexcept;

  unsigned root;
  std::vector<region> regions;
  std::optional<std::size_t> read_only;  // One that must not be written although its pages allow it.
  std::shared_ptr<broadcast_part> part;
};

}  // namespace cofab::detail
