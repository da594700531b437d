#pragma once

#include <list>
#include <unordered_map>

#include "memory/revocation.hpp"
#include "transfer/chunk_pipeline.hpp"

namespace cofab::detail {

/// The revocations that one rail holds up, each until nothing on the rail can be touching its region.
///
/// Where closing a registration does not stop a transfer that has begun, that takes a fence: the peer's answer follows
/// every write that it had begun, and our request follows every reply to its reads. Where our own posts use the
/// registration, it takes their completion. A peer that has claimed the region is told, and then fenced.
class settlements final : timer {
 public:
  settlements(transfer_host& host, const chunk_pipeline& rma, protocol::fences& fences) noexcept
      : timer(host.owner), host_(host), rma_(rma), fences_(fences) {}
  /// Only once the link is closed.
  ~settlements() override {
    while (!waiting_.empty()) release_first();
  }

  void add(std::shared_ptr<revocation> pending, bool claimed);
  void expedite(const revocation& pending);
  void release_settled();
  /// Whether the oldest should have settled by now. The session is woken when that time comes.
  [[nodiscard]] bool overdue() const noexcept { return !waiting_.empty() && !pending(); }
  [[nodiscard]] bool empty() const noexcept { return waiting_.empty(); }

 private:
  struct entry final : disposable {
    std::shared_ptr<revocation> pending;
    std::uint64_t fence = 0;
    std::uint64_t last_chunk = 0;
    time_point deadline;  // Never before that of the entry in front.
  };
  using entry_list = std::list<std::unique_ptr<entry>>;

  void on_expiry() override { host_.wake(); }
  void release_first() noexcept;

  transfer_host& host_;
  const chunk_pipeline& rma_;
  protocol::fences& fences_;
  entry_list waiting_;
  std::unordered_map<const revocation*, entry_list::iterator> places_;
};

}  // namespace cofab::detail
