#include "transfer/portion.hpp"

#include "memory/region_state.hpp"
#include "protocol/descriptor.hpp"
#include "support/internals.hpp"

namespace cofab::detail {

portion_move::portion_move(const transfer_operation& whole, const portion_plan& plan, std::vector<pair> all) noexcept
    : transfer_operation({}, 0, whole.way), pairs(std::move(all)) {
  entry = [](const transfer_operation& op, std::size_t index) {
    const pair& found = static_cast<const portion_move&>(op).pairs[index];
    return transfer_entry{found.local, found.remote};
  };
  entries = pairs.size();
  total = plan.size;
  loan = whole.loan;
  is_portion = true;
  is_direct = plan.route.is_direct;
}

void portion::start_copies() {
  const auto what = whole.way == direction::write ? gpu_task::kind::load : gpu_task::kind::store;
  std::byte* host = here.bytes().data();
  for (const auto& [at, size] : plan.pieces) {
    const region_view& local = whole.entry(whole, at.entry).local;
    copies.add(*local.state->on_gpu(), what, here, {local.bytes.data() + at.offset, host, size});
    host += size;
  }
  copies.submit();
}

std::vector<std::byte> portion::remote_pieces() const {
  std::vector<std::byte> encoded(plan.pieces.size() * protocol::portion_piece::encoded_size);
  protocol::writer out(encoded.data());
  for (const auto& [at, size] : plan.pieces) {
    const remote_region& remote = whole.entry(whole, at.entry).remote;
    out.put(internals::descriptor(remote)->region, std::uint64_t{internals::offset(remote) + at.offset},
            static_cast<std::uint32_t>(size));
  }
  return encoded;
}

portion_move& portion::make_move() {
  std::vector<portion_move::pair> pairs;
  if (here && there) {
    pairs.push_back({{here.registered(), here.bytes()}, there});
    return move.emplace(whole, plan, std::move(pairs));
  }
  pairs.reserve(plan.pieces.size());
  std::size_t passed = 0;
  for (const auto& [at, size] : plan.pieces) {
    const auto [local, remote] = whole.entry(whole, at.entry);
    pairs.push_back({here ? region_view(here.registered(), here.bytes().subspan(passed, size))
                          : region_view(local.state, local.bytes.subspan(at.offset, size)),
                     there ? there.slice(passed, size) : remote.slice(at.offset, size)});
    passed += size;
  }
  return move.emplace(whole, plan, std::move(pairs));
}

}  // namespace cofab::detail
