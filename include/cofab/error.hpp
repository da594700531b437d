#pragma once

#include <stdexcept>
#include <string>
#include <system_error>
#include <type_traits>

#include <cofab/detail/asio_errors.hpp>

namespace cofab {

/// Why a call or an operation failed. Each also equals the nearest std::errc. The numbers are stable, so new codes
/// come at the end.
///
/// errc::peer_lost, errc::closed and errc::protocol_violation mean that the session has ended. So does
/// asio::error::eof, once the peer has closed in good order and all that it sent has been read. The session survives
/// the others, unless they say otherwise. A cancelled operation ends with asio::error::operation_aborted.
enum class errc {  // NOLINT(performance-enum-size): std::error_code holds an int
  /// A limit ran out. A close or a large message that makes no progress also ends the session.
  timed_out = 1,
  /// The peer died, aborted or fell silent. Messages that had arrived can still be read.
  peer_lost,
  /// The session, or another object, was closed on this side.
  closed,
  /// Nothing listens at that address on that provider.
  connection_refused,
  /// There is no route to the address.
  unreachable,
  /// The address's name is unknown.
  host_not_found,
  /// The address is malformed.
  invalid_address,
  /// The port is taken.
  address_in_use,
  /// No NIC in use has the address, or reaches it.
  address_not_available,
  /// An option or a `COFAB_` variable has a bad value, or the variable is misspelt.
  invalid_option,
  /// The call cannot take that value.
  invalid_argument,
  /// The provider, the NIC, libfabric itself or CUDA's driver is missing.
  provider_unavailable,
  /// options::event_loop asks for io_uring, and the kernel refused it.
  io_uring_unavailable,
  /// The handle is empty, or was moved from.
  null_handle,
  /// It is over options::max_message_size or a server's `max_memory`, or does not fit the region given.
  message_too_large,
  /// A slice does not fit, or there is no such lane, rank or piece.
  out_of_range,
  /// An atomic's word is not aligned to 8 bytes.
  misaligned,
  /// The region does not allow this, or has been revoked.
  access_denied,
  /// The region is another runtime's, or is from before the peer restarted.
  foreign_region,
  /// The bytes are not an encoded remote_region, or are damaged.
  invalid_descriptor,
  /// Memory did not register, usually because of `ulimit -l`.
  registration_failed,
  /// A limit is used up, such as one of the `max_` options.
  limit_reached,
  /// There are no file descriptors or memory left.
  out_of_resources,
  /// The server is at one of its limits, and refused the session.
  peer_busy,
  /// The secrets differ, only one side has one, or there is none on an RDMA device.
  not_admitted,
  /// The peer is not cofab, speaks another version, uses another kind of endpoint, or died in the handshake.
  incompatible_peer,
  /// The peer broke the protocol, which ends the session; or a mesh's members called different collectives.
  protocol_violation,
  /// The provider, the peer or GPU memory cannot do this safely, or the process may not use netlink.
  not_supported,
  /// The provider failed in another way. This can also end a session.
  fabric_failure,
  /// The server has no handler of that name.
  unknown_method,
  /// The handler threw. Unless that was an rpc::status, only the server's log has its text.
  call_failed,
  /// The types at a call's two ends differ, or the bytes are no value of their type.
  invalid_encoding,
  /// The server takes no more calls. This one did not run, so it is safe to send elsewhere.
  server_draining,
  /// A member of the mesh was lost during this collective, or since the last one.
  member_lost,
  /// An entry in a list of hosts is malformed or ambiguous.
  invalid_host_file,
  /// An atomic's rail closed, so it may or may not have been applied.
  outcome_unknown,
  /// The process forked, or changed its user, after the runtime was made.
  process_changed,
  /// Both ends sent past the limits, and neither received.
  deadlock,
  /// RPC is reading that lane.
  lane_in_use,
  /// CUDA failed at one of the two ends, whose log has its words.
  gpu_failure,
  /// The stream that GPU memory waits for is being captured into a graph.
  stream_capturing,
  /// The bytes of a GPU's region were given where the CPU would touch them. Give the region itself.
  bytes_on_gpu,
  /// Another thread is running the object's io_context. The call itself throws this.
  wrong_thread,
};

/// The category of every `errc`.
const std::error_category& error_category() noexcept;
/// Lets an `errc` convert to a std::error_code.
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
  /// `text` is the whole of `what()`.
  error(std::error_code code, const std::string& text) : detail::asio_exception(detail::for_asio(code)), text_(text) {}
  /// The cause, in words.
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
