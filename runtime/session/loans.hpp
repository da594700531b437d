// What RPC needs of a session beyond its API. A loan is named by its call's number.
#pragma once

#include <cofab/session.hpp>

namespace cofab::detail {

/// A read or write of lent memory.
struct loan_transfer : batch_transfer {
  loan_transfer(handle target, direction which, std::vector<transfer> batch, std::uint64_t of) noexcept
      : batch_transfer(std::move(target), 0, which, std::move(batch), std::nullopt) {
    loan = of;
  }
};

/// From its return, the peer reaches nothing through that loan. With an older peer it does nothing, and returns false.
[[nodiscard]] bool recall_loan(const handle& session, std::uint64_t loan) noexcept;
/// The peer has no more reads or writes of the loan, which may never have been recalled.
void forget_loan(const handle& session, std::uint64_t loan) noexcept;

}  // namespace cofab::detail
