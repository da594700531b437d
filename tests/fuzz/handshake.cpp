// Neither side of the handshake crashes on any bytes, and neither takes them for proof of a secret.
#include <cstdlib>

#include "protocol/handshake.hpp"

using namespace cofab::detail::protocol;
using namespace std::chrono_literals;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  static const auto key = derive_key("a secret that the fuzzer does not hold");

  const auto verdict = server_handshake(std::nullopt, 1, 5s).judge(bytes, 1s);
  client_handshake open(std::nullopt, {});
  if (verdict.admitted == static_cast<bool>(open.on_accepted(verdict.reply))) std::abort();
  if (!open.on_accepted(bytes) && !handshake::decode(bytes)) std::abort();
  if (!open.on_rejected(bytes)) std::abort();

  server_handshake server(key, 1, 5s);
  if (server.judge(bytes, 1s).admitted) std::abort();
  client_handshake client(key, {});
  if (!client.on_accepted(bytes) || !client.on_rejected(bytes)) std::abort();
  if (client.on_rejected(server.judge(client.request(), 1s).reply) || !client.on_accepted(bytes)) std::abort();
  return 0;
}
