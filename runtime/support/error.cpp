#include <cofab/detail/handle.hpp>
#include <cofab/error.hpp>

#include <algorithm>
#include <array>
#include <new>

#include "support/log.hpp"
#include "support/special_codes.hpp"

namespace cofab {
namespace {

struct meaning {
  errc code;
  std::errc portable;  // Zero where there is none.
  const char* text;
};

using std_errc = std::errc;

// An operation completes with a bare code, so each text carries its own remedy.
constexpr std::array meanings{
    meaning{errc::timed_out, std_errc::timed_out, "timed out"},
    meaning{errc::peer_lost, std_errc::connection_reset,
            "the peer died or went silent; session::close_reason() says more"},
    meaning{errc::closed, std_errc::connection_aborted, "closed on this side; session::close_reason() says why"},
    meaning{errc::connection_refused, std_errc::connection_refused,
            "connection refused: check that the server listens at that address, on the same provider"},
    meaning{errc::unreachable, std_errc::host_unreachable, "no route to the peer: check the address and the network"},
    meaning{errc::host_not_found, std_errc{}, "the host name did not resolve: check it, or use a numeric address"},
    meaning{
        errc::invalid_address, std_errc::invalid_argument,
        "malformed address: write host:port or [v6]:port, with a port up to 65535; a link-local one needs %interface"},
    meaning{errc::address_in_use, std_errc::address_in_use, "the port is in use: choose another, or port 0"},
    meaning{errc::address_not_available, std_errc::address_not_available,
            "no NIC in use has or reaches that address: check the provider and nics options, or run cofab doctor"},
    meaning{errc::invalid_option, std_errc::invalid_argument, "an option or a COFAB_* variable has a bad value"},
    meaning{errc::invalid_argument, std_errc::invalid_argument,
            "invalid argument: the operation's comment says what it takes"},
    meaning{errc::provider_unavailable, std_errc::no_such_device,
            "the provider or NIC is not available: run cofab doctor"},
    meaning{errc::io_uring_unavailable, std_errc::operation_not_permitted,
            "io_uring is denied: allow it, or set COFAB_EVENT_LOOP=epoll"},
    meaning{errc::null_handle, std_errc::bad_file_descriptor, "the handle is null: default-constructed or moved from"},
    meaning{
        errc::message_too_large, std_errc::message_size,
        "the message is too large: split it, or raise max_message_size (and max_received_bytes, which caps it) at both "
        "ends; async_receive_into needs a region that holds it; an all-gather takes 8 KiB at most"},
    meaning{errc::out_of_range, std_errc::result_out_of_range,
            "the remote region or lent piece is smaller than the transfer, or no such piece was lent: slice the local "
            "region to fit"},
    meaning{errc::misaligned, std_errc::invalid_argument, "an atomic's word must be aligned to 8 bytes"},
    meaning{errc::access_denied, std_errc::permission_denied,
            "the remote region does not allow this, or was revoked: its owner must expose it with that access; or the "
            "local one is read-only"},
    meaning{errc::foreign_region, std_errc::invalid_argument,
            "the region belongs to another runtime, or to the peer before it restarted: use a fresh descriptor from "
            "this peer and a region from this runtime"},
    meaning{errc::invalid_descriptor, std_errc::bad_message,
            "not an encoded remote_region: pass exactly the bytes that encode() returned"},
    meaning{errc::registration_failed, std_errc::not_enough_memory,
            "memory could not be registered: raise the memlock limit (ulimit -l), or run cofab doctor"},
    meaning{errc::limit_reached, std_errc::no_buffer_space,
            "this runtime is at max_sessions, max_pinned_bytes or max_received_bytes: release some, or raise it"},
    meaning{errc::out_of_resources, std_errc::too_many_files_open,
            "out of file descriptors or memory: close some, or raise the limit (ulimit -n)"},
    meaning{errc::peer_busy, std_errc::connection_refused,
            "the peer is at a limit on sessions, handshakes or memory: try later, or raise its limits"},
    meaning{errc::not_admitted, std_errc::permission_denied,
            "both sides need the same secret, and on an RDMA device they need one unless trust_network is set: run "
            "`export COFAB_SECRET_FILE=~/.cofab-secret; test -s ~/.cofab-secret || (umask 077; head -c 32 /dev/urandom "
            "| base64 >~/.cofab-secret)` for each, and copy that file to hosts that do not share the home directory"},
    meaning{
        errc::incompatible_peer, std_errc::protocol_not_supported,
        "the peer is not cofab, has another kind of endpoint, or shares no protocol version with this one: check "
        "the port, and that COFAB_PROVIDER and COFAB_ENDPOINTS agree at both ends (shm needs one host), or upgrade"},
    meaning{errc::protocol_violation, std_errc::protocol_error,
            "the peer broke the protocol; session::close_reason() says how"},
    meaning{
        errc::not_supported, std_errc::operation_not_supported,
        "that cannot be done safely here: atomics do not work on GPU memory; on host memory, the region's owner may "
        "have to set native_atomics=false"},
    meaning{errc::fabric_failure, std_errc::io_error, "the provider failed: run with COFAB_LOG=debug for its words"},
    meaning{errc::unknown_method, std_errc::function_not_supported, "the server has no such method"},
    meaning{errc::call_failed, std_errc{}, "the handler failed"},
    meaning{errc::invalid_encoding, std_errc::bad_message,
            "an argument or result did not decode: check that both sides use the same types"},
    meaning{errc::server_draining, std_errc::connection_refused, "the server takes no more calls: use another"},
    meaning{errc::member_lost, std_errc::connection_reset, "a member of the mesh was lost"},
    meaning{errc::invalid_host_file, std_errc::invalid_argument, "the host file is malformed"},
    meaning{errc::outcome_unknown, std_errc{},
            "the rail that carried the atomic closed, so it may or may not have been applied: read the word to tell"},
    meaning{errc::process_changed, std_errc::operation_not_permitted,
            "this process was forked, or changed its user or groups, after the fabric was opened: do that before the "
            "first runtime is made"},
    meaning{errc::deadlock, std_errc::resource_deadlock_would_occur,
            "both ends are sending and neither is receiving, and what waits has reached max_message_size or "
            "max_received_bytes: receive while you send, as with && or a coroutine of its own"},
    meaning{errc::lane_in_use, std_errc::device_or_resource_busy,
            "an RPC client or server is reading lanes 0 and 2 of this session: use lane(1) for your own messages"},
    meaning{errc::gpu_failure, std_errc::io_error,
            "CUDA failed at one end, and the log there has its words: the memory may have been freed, or a kernel may "
            "have faulted, after which only a new process can use that GPU"},
    meaning{errc::stream_capturing, std_errc::device_or_resource_busy,
            "the stream that this GPU memory waits for is being captured into a graph: start the operation outside the "
            "capture, or name another stream with region::after"},
    meaning{errc::bytes_on_gpu, std_errc::bad_address,
            "these bytes are in GPU memory, which the CPU cannot touch: pass the region itself to async_send or "
            "async_receive_into, or lend it to the call"},
    meaning{errc::wrong_thread, std_errc::operation_not_permitted,
            "this object was used from the wrong thread, while another runs its io_context: asio::post or "
            "asio::co_spawn the work on its get_executor()"},
};

const meaning* find_meaning(int value) noexcept {
  const auto* found = std::ranges::find(meanings, static_cast<errc>(value), &meaning::code);
  return found == meanings.end() ? nullptr : found;
}

// Boost makes a standard category of each of its own, and can find its way back from that.
#if COFAB_BOOST_ASIO
namespace codes = boost::system;
#else
namespace codes = std;
#endif

class category final : public codes::error_category {  // NOLINT(*-virtual-class-destructor): it is never destroyed
 public:
  [[nodiscard]] const char* name() const noexcept override { return "cofab"; }

  using codes::error_category::message;
  [[nodiscard]] std::string message(int value) const override {
    const meaning* found = find_meaning(value);
    return found ? found->text : "unknown cofab error";
  }

  [[nodiscard]] codes::error_condition default_error_condition(int value) const noexcept override {
    const meaning* found = find_meaning(value);
    if (found && found->portable != std::errc{}) return {static_cast<int>(found->portable), codes::generic_category()};
    return {value, *this};
  }
};

class handler_errno final : public std::error_category {
 public:
  [[nodiscard]] const char* name() const noexcept override { return "cofab.handler"; }
  [[nodiscard]] std::string message(int value) const override { return std::generic_category().message(value); }
  [[nodiscard]] std::error_condition default_error_condition(int value) const noexcept override {
    return {value, std::generic_category()};
  }
};

class slice_refusal final : public codes::error_category {  // NOLINT(*-virtual-class-destructor): it is never destroyed
 public:
  [[nodiscard]] const char* name() const noexcept override { return "cofab.slice"; }

  using codes::error_category::message;
  [[nodiscard]] std::string message(int /*value*/) const override {
    return "a slice cannot be revoked, since it shares its region's key: revoke the whole region, or register that "
           "part "
           "by itself";
  }

  [[nodiscard]] codes::error_condition default_error_condition(int /*value*/) const noexcept override {
    return {EINVAL, codes::generic_category()};
  }
};

// Never destroyed, so that codes stay usable at exit.
template <class Category>
const Category& lasting() noexcept {
  alignas(Category) static std::array<std::byte, sizeof(Category)> storage;
  static const auto* const instance = ::new (storage.data()) Category;
  return *instance;
}

}  // namespace

const std::error_category& error_category() noexcept { return lasting<category>(); }
const std::error_category& detail::handler_errno_category() noexcept { return lasting<handler_errno>(); }

std::error_code detail::slice_not_revocable() noexcept {
  return {static_cast<int>(errc::invalid_argument), lasting<slice_refusal>()};
}

bool operator==(const std::error_code& left, errc right) noexcept {
  return left == make_error_code(right) || (right == errc::invalid_argument && left == detail::slice_not_revocable()) ||
         (right == errc::call_failed && left.category() == detail::handler_errno_category());
}

std::error_code make_error_code(errc code) noexcept { return {static_cast<int>(code), error_category()}; }

#if COFAB_BOOST_ASIO
bool operator==(const detail::asio_code& left, errc right) noexcept { return std::error_code(left) == right; }

detail::asio_code detail::for_asio(std::error_code code) noexcept {
  if (code.category() == std::system_category()) return {code.value(), codes::system_category()};
  if (code.category() == std::generic_category()) return {code.value(), codes::generic_category()};
  return code;
}
#endif

std::optional<std::error_code> detail::code_of(const std::exception& failure) noexcept {
  if (const auto* const ours = dynamic_cast<const asio_exception*>(&failure)) return std::error_code(ours->code());
  const auto* const standard = dynamic_cast<const std::system_error*>(&failure);
  return standard ? std::optional(standard->code()) : std::nullopt;
}

void detail::throw_code(std::error_code code) { throw asio_exception(for_asio(code)); }

void detail::throw_null_handle(const char* kind) {
  raise(errc::null_handle,
        "this {} is null: it was default-constructed or moved from, or is a mesh's peer that is not up", kind);
}

}  // namespace cofab
