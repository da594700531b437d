#pragma once

#include <list>
#include <unordered_set>

#include "memory/exposure_cache.hpp"
#include "transfer/transfer_host.hpp"

namespace cofab::detail {

/// Carries out the peer's reads, writes and atomics that come as records. It checks the region and the loan for each,
/// and again for each part of a reply.
class access_server {
 public:
  access_server(transfer_host& host, exposure_cache& exposed) noexcept : host_(host), exposed_(exposed) {}

  void on_record(const protocol::write_bytes& record);
  void on_record(const protocol::read_bytes& record);
  void on_record(const protocol::atomic_request& record);
  void on_record(const protocol::borrow& record) noexcept { loan_ = record.number; }

  /// Refuses the loan's records from now on, and tells the peer; and the reverse.
  void recall(std::uint64_t loan);
  void forget(std::uint64_t loan);
  [[nodiscard]] std::size_t recalled() const noexcept { return recalled_.size(); }
  [[nodiscard]] bool is_recalled(std::uint64_t loan) const noexcept { return loan != 0 && recalled_.contains(loan); }

  void acknowledge() {
    if (acknowledged_ != written_ && host_.frames.try_write(protocol::written{written_})) acknowledged_ = written_;
  }
  void pump();

 private:
  struct unanswered_read : protocol::read_bytes {
    std::uint64_t loan;
  };

  /// Shortens the request by what it sends, and returns whether that was all.
  bool reply(unanswered_read& request);

  transfer_host& host_;
  exposure_cache& exposed_;
  std::uint64_t written_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t replied_ = 0;
  std::list<unanswered_read, cached_allocator<unanswered_read>> reads_;
  std::uint64_t loan_ = 0;
  std::unordered_set<std::uint64_t> recalled_;
};

}  // namespace cofab::detail
