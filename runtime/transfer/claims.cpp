#include "transfer/claims.hpp"

#include <cstring>

#include "support/log.hpp"

namespace cofab::detail {

bool claims::admit(const protocol::descriptor* whole, nic_pair nics) const {
  if (!whole || !whole->key_for(nics.theirs | protocol::claim_bit)) return true;
  if (gone_ == whole->region) raise(errc::access_denied, "the region has been revoked or dropped");
  return held_.contains(whole->region);
}

claim_table::slot& claims::scratch(registry& memory) {
  try {
    return scratch_ ? *scratch_ : scratch_.emplace(*memory.claims());
  } catch (const error& failure) {
    raise(no_rail, "{}", failure.what());
  }
}

// The first two words of the slot are a claim's.
rma_post claims::flush_from(const remote_span& word, nic_pair nics, registry& memory) {
  const claim_table::slot& ours = scratch(memory);
  return {.local = {{{ours.data() + (2 * word.size), word.size, ours.local_key(nics.ours)}}},
          .remote = {word},
          .local_count = 1,
          .remote_count = 1,
          .reading = true};
}

remote_span claims::word_to_flush_from(nic_pair nics, registry& memory) {
  const protocol::nic_key slot = scratch(memory).key(nics.ours);
  return {slot.base, sizeof(std::uint64_t), slot.key};
}

std::array<rma_post, 2> claims::posts_for(const protocol::descriptor& whole, nic_pair nics, registry& memory) {
  constexpr std::size_t word = sizeof(std::uint64_t);
  if (!memory.traits(nics.ours).keys_recycle) raise(no_rail, "the descriptor is for another kind of NIC");
  std::byte* const ours = scratch(memory).data();
  void* const local_key = scratch(memory).local_key(nics.ours);
  const protocol::nic_key& theirs = *whole.key_for(nics.theirs | protocol::claim_bit);
  ours[word] = std::byte{1};
  std::array<rma_post, 2> posts{};
  posts[0].local[0] = {ours + word, 1, local_key};
  posts[0].remote[0] = {theirs.base + word + seat, 1, theirs.key};
  posts[1].local[0] = {ours, word, local_key};
  posts[1].remote[0] = {theirs.base, word, theirs.key};
  posts[1].reading = true;
  for (rma_post& post : posts) post.local_count = post.remote_count = 1;
  return posts;
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): a claim was posted
void claims::on_completed() {
  const std::uint64_t region = *std::exchange(pending_, std::nullopt);
  std::uint64_t found = 0;
  std::memcpy(&found, scratch_->data(), sizeof found);
  if (found != protocol::claim_word(region)) {
    mark<"a claim finds its region gone">();
    gone_ = region;
  }
  if (gone_ != region) held_.insert(region);
}
// NOLINTEND(bugprone-unchecked-optional-access)

// It can overtake the completion of the claim that it answers.
void claims::on_revoked(std::uint64_t region) noexcept {
  held_.erase(region);
  if (pending_ != region) return;
  mark<"a revocation overtakes its claim">();
  gone_ = region;
}

}  // namespace cofab::detail
