// What the two sides of RPC share.
#pragma once

#include "operation.hpp"

#include <cofab/rpc.hpp>

#include "session/rpc_support.hpp"
#include "support/internals.hpp"
#include "support/log.hpp"

namespace cofab::python {

/// The largest message that may be sent, and the option that decides it.
struct size_limit {
  std::size_t bytes;
  const char* option;

  /// The lower of this and another.
  [[nodiscard]] size_limit or_lower(size_limit other) const noexcept { return other.bytes < bytes ? other : *this; }

  /// Throws errc::message_too_large unless `size` bytes fit behind a header.
  void check(const char* what, std::size_t header, std::size_t size) const {
    if (header + size <= bytes) return;
    detail::raise(errc::message_too_large,
                  "{} has {} bytes and a header of {}, and {} is {}: split it, lend the memory, or raise that limit",
                  what, size, header, option, bytes);
  }
};

inline size_limit limit_of(const session& peer) {
  return {detail::message_limit(detail::internals::core(peer)), "the lower of the two ends' max_message_size"};
}

/// An argument or a result, copied on Python's thread into what will be its message. The native thread then adds only
/// the header, so it is never held up by a large copy.
class prepared_message {
 public:
  /// Throws as `size_limit::check` does, before it reads any of the buffer.
  prepared_message(nb::handle exporter, const char* what, std::size_t header, size_limit limit) : header_(header) {
    const exported_bytes source(exporter);
    limit.check(what, header, source.bytes().size());
    std::ranges::copy(source.bytes(), rpc::detail::unfilled(*message_, header + source.bytes().size()).data() + header);
  }

  /// Until `complete`.
  [[nodiscard]] std::size_t size() const { return rpc::detail::bytes_of(*message_).size(); }

  /// Replaces a message that holds only its header with the whole one. Only once.
  void complete(rpc::output& begun) const {
    const std::span<const std::byte> header = rpc::detail::bytes_of(begun);
    if (header.size() != header_) throw std::logic_error("a message's header does not fit the room left for it");
    std::ranges::copy(header, rpc::detail::bytes_of(*message_).data());
    begun = std::move(*message_);
  }

 private:
  std::shared_ptr<rpc::output> message_ = std::make_shared<rpc::output>();  // Shared, so that a command can hold it.
  std::size_t header_;
};

inline double in_seconds(steady_clock::duration length) { return std::chrono::duration<double>(length).count(); }

inline nb::dict methods_of(std::vector<rpc::method_stats> methods) {
  nb::dict all;
  for (rpc::method_stats& method : methods) {
    nb::dict fields;
    fields["calls"] = method.calls;
    fields["errors"] = method.errors;
    fields["total_latency"] = in_seconds(method.total_latency);
    fields["latency"] = std::vector(method.latency.begin(), method.latency.end());
    all[to_python(std::move(method.name))] = fields;
  }
  return all;
}

}  // namespace cofab::python

template <>
struct cofab::rpc::codec<cofab::python::prepared_message> {
  using encoded_as = payload;
  static void encode(const python::prepared_message& value, output& out) { value.complete(out); }
};
