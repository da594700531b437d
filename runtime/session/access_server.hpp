#pragma once

#include <list>

#include "memory/exposure_cache.hpp"
#include "session/session_context.hpp"

namespace cofab::detail {

/// Carries out the peer's reads, writes and atomics that come as records. It checks the region for each, and again for
/// each part of a reply. A read or write that it refuses throws errc::peer_lost, as a NIC would drop the connection.
class access_server {
 public:
  access_server(session_context& context, exposure_cache& exposed) noexcept : context_(context), exposed_(exposed) {}

  void on_record(const protocol::write_bytes& record);
  void on_record(const protocol::read_bytes& record);
  void on_record(const protocol::atomic_request& record);

  void acknowledge() {
    if (acknowledged_ != written_ && context_.frames.try_write(protocol::written{written_})) acknowledged_ = written_;
  }
  void pump();

 private:
  std::byte* require(std::uint64_t region, std::uint64_t offset, std::uint64_t size, bool exposure::* right);
  /// Shortens the request by what it sends, and returns whether that was all.
  bool reply(protocol::read_bytes& request);

  session_context& context_;
  exposure_cache& exposed_;
  std::uint64_t written_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::list<protocol::read_bytes, cached_allocator<protocol::read_bytes>> reads_;
};

}  // namespace cofab::detail
