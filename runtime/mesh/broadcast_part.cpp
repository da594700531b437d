#include "mesh/broadcast_part.hpp"

#include <algorithm>

#include "memory/gpu_order.hpp"
#include "memory/region_state.hpp"
#include "session/runtime_core.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::detail {
namespace {

using mesh_wire::broadcast_terms;

void check_regions(const runtime_core& home, const broadcast_operation& op, bool receives) {
  for (std::size_t index = 0; index < op.regions.size(); ++index) {
    const region_view& next = internals::view(op.regions[index]);
    if (!next.state) raise(errc::null_handle, "its region {} is null", index);
    if (&next.state->memory_registry() != home.memory().get())
      raise(errc::foreign_region, "its region {} is another runtime's: register it with the mesh's", index);
    if (receives && !next.bytes.empty() && (!next.state->writable() || op.read_only == index))
      raise(errc::access_denied, "its region {} is read-only, and only the root's may be", index);
  }
}

// A member passes on what lies in its own memory, so an overlap would damage the bytes of those after it.
void check_apart(const std::vector<region>& regions) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> starts;
  for (std::size_t index = 0; index < regions.size(); ++index) {
    if (regions[index].size() != 0)
      starts.emplace_back(reinterpret_cast<std::uintptr_t>(regions[index].bytes().data()), index);
  }
  std::ranges::sort(starts);
  const auto overlap = std::ranges::adjacent_find(starts, [&regions](const auto& low, const auto& high) {
    return high.first - low.first < regions[low.second].size();
  });
  if (overlap != starts.end()) {
    raise(errc::invalid_argument, "its regions {} and {} overlap: list each byte once", overlap->second,
          std::next(overlap)->second);
  }
}

}  // namespace

broadcast_part::broadcast_part(const runtime_core& home, unsigned own_rank, std::size_t mesh_size,
                               const broadcast_operation& op)
    : rank(own_rank), members(mesh_size), root(op.root) {
  try {
    if (root >= members) raise(errc::out_of_range, "its root is {}, and the mesh has ranks 0 to {}", root, members - 1);
    check_regions(home, op, rank != root);
    if (rank != root) check_apart(op.regions);
    awaited_work work;
    for (const region& next : op.regions) work.add(internals::view(next));
    streams = work.task();
    memory = byte_run(op.regions);
  } catch (const error& failure) {
    refusal = failure;
  }
}

mesh_wire::bytes broadcast_part::terms() const {
  broadcast_terms own{.root = root, .size = memory.size(), .on_gpu = memory.on_gpu()};
  if (refusal) {
    own.refusal = static_cast<std::uint8_t>(refusal->code().value());
    own.reason = refusal->what();
  } else if (rank == root && !own.on_gpu && own.size <= mesh_wire::max_enclosed_size) {
    own.enclosed.resize(own.size);
    memory.load(0, own.enclosed);
  }
  return mesh_wire::encode_terms(own);
}

std::optional<error> broadcast_part::objection_to(const all_terms& terms) const {
  const auto first = [&terms](auto holds) {
    return static_cast<std::size_t>(std::ranges::find_if(terms, holds) - terms.begin());
  };
  if (const std::size_t odd = first([](const auto& each) { return each.refusal != 0; }); odd < members) {
    return error(static_cast<errc>(terms[odd].refusal),
                 fmt::format("rank {} cannot take part: {}", odd, terms[odd].reason));
  }
  if (const std::size_t odd = first([this](const auto& each) { return each.root != root; }); odd < members) {
    return error(errc::invalid_argument,
                 fmt::format("rank {} takes {} for the root, and rank {} takes {}: give all the same", rank, root, odd,
                             terms[odd].root));
  }
  const std::uint64_t size = terms[root].size;
  if (const std::size_t odd = first([size](const auto& each) { return each.size != size; }); odd < members) {
    return error(errc::invalid_argument,
                 fmt::format("the root, rank {}, has {} bytes, and rank {} has {}: give all the same total", root, size,
                             odd, terms[odd].size));
  }
  return std::nullopt;
}

// The loop cannot wait for a copy to a GPU, so one member with such memory makes all of them relay.
bool broadcast_part::take_enclosed(const all_terms& terms) const {
  const mesh_wire::bytes& enclosed = terms[root].enclosed;
  if (enclosed.size() != memory.size() || std::ranges::any_of(terms, &broadcast_terms::on_gpu)) return false;
  if (rank != root) memory.store(0, enclosed);
  return true;
}

}  // namespace cofab::detail
