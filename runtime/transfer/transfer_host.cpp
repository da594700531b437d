#include "transfer/transfer_host.hpp"

namespace cofab::detail {

void transfer_host::conclude(operation& op, session_part& part, std::error_code result) noexcept {
  assert(stats.operations_in_flight > 0);
  const std::unique_ptr<timer> grace(std::exchange(part.grace, nullptr));
  if (result && result != errc::closed && result != cancelled() && result != end_of_session()) ++stats.errors;
  --stats.operations_in_flight;
  last_completion_ = owner.complete(op, result == errc::closed && grace ? cancelled() : result);
}

void transfer_host::end_portion(transfer_operation& op, std::error_code result) noexcept {
  op.unlink();
  op.result = result;
  op.done = true;
  wake();
}

}  // namespace cofab::detail
