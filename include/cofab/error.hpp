#pragma once

#include <stdexcept>
#include <string>
#include <system_error>
#include <type_traits>

#include <cofab/detail/asio_errors.hpp>

namespace cofab {

/// Why a call or an operation failed. docs/errors.md says whether the session survives each.
/// The numbers are stable: add at the end.
enum class errc {  // NOLINT(performance-enum-size): std::error_code holds an int
  timed_out = 1,
  peer_lost,
  closed,
  connection_refused,
  unreachable,
  host_not_found,
  invalid_address,
  address_in_use,
  address_not_available,
  invalid_option,
  invalid_argument,
  provider_unavailable,
  io_uring_unavailable,
  null_handle,
  message_too_large,
  out_of_range,
  misaligned,
  access_denied,
  foreign_region,
  invalid_descriptor,
  registration_failed,
  limit_reached,
  out_of_resources,
  peer_busy,
  not_admitted,
  incompatible_peer,
  protocol_violation,
  not_supported,
  fabric_failure,
  unknown_method,
  call_failed,
  invalid_encoding,
  server_draining,
  member_lost,
  invalid_host_file,
  outcome_unknown,
  process_changed,
  deadlock,
  lane_in_use,
  gpu_failure,
  stream_capturing,
  bytes_on_gpu,
  wrong_thread,
};

/// The category of every `errc`.
const std::error_category& error_category() noexcept;
std::error_code make_error_code(errc code) noexcept;
/// As comparing with `make_error_code(right)`, except that an errno which an RPC handler threw equals `call_failed`
/// too, and the refusal to revoke a slice equals `invalid_argument`.
bool operator==(const std::error_code& left, errc right) noexcept;
#if COFAB_BOOST_ASIO
bool operator==(const detail::asio_code& left, errc right) noexcept;
#endif

/// What set-up calls throw. `what()` names the cause, the figures and the remedy. It is a std::system_error, or with
/// Boost.Asio a boost::system::system_error.
class error : public detail::asio_exception {
 public:
  error(std::error_code code, const std::string& text) : detail::asio_exception(detail::for_asio(code)), text_(text) {}
  [[nodiscard]] const char* what() const noexcept override { return text_.what(); }

 private:
  std::runtime_error text_;  // A string whose copy cannot throw.
};

}  // namespace cofab

template <>
struct std::is_error_code_enum<cofab::errc> : std::true_type {};

#if COFAB_BOOST_ASIO
template <>
struct boost::system::is_error_code_enum<cofab::errc> : std::true_type {};
#endif
