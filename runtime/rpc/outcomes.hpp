// How a call's end is made, sent and read back.
#pragma once

#include <cofab/rpc/status.hpp>

#include "rpc/wire.hpp"

namespace cofab::rpc::detail {

/// A failure that no handler threw. Without a text, it has its code's.
outcome failed(std::error_code code, std::string text = {});
/// The exception being handled, as a handler's caller gets it.
outcome thrown_by_handler();
/// The same exception, as errc::invalid_encoding.
outcome undecodable(const char* what);
/// Its text, whatever its type.
std::string text_of_exception();

/// What the caller may know of a failure. Only a status is meant for it, so any other text goes to the log.
outcome disclosed(const outcome& thrown, std::string_view method, std::string_view caller);

/// Such as "u64 -> anything".
std::string text_of(const signature& types);

/// What a handler threw, as a reply.
output encode_failure(std::uint64_t id, const outcome& thrown);
/// What the caller gets for a reply that is not `ok`. Throws a violation.
outcome decode_failure(wire::status status, std::span<const std::byte> body);

}  // namespace cofab::rpc::detail
