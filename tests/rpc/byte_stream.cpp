// cofab::stream under Asio's own algorithms, and under TLS.
#include "rpc/fixture.hpp"

#include <asio/read.hpp>
#include <asio/read_until.hpp>
#include <asio/write.hpp>

#ifdef COFAB_TEST_OPENSSL
#include <asio/ssl.hpp>
#endif

namespace test {
namespace {

task<> write_and_shut(cofab::stream to, std::string text) {
  co_await asio::async_write(to, asio::buffer(text), asio::use_awaitable);
  to.shutdown_send();
}

task<> read_to_end(cofab::stream from, std::string expected) {
  std::string all;
  CHECK(co_await error_of(asio::async_read(from, asio::dynamic_buffer(all), asio::use_awaitable)) == eof);
  CHECK((all == expected));
}

TEST_CASE("stream: both directions carry more than their windows at once, and each ends by itself") {
  stage on;
  on.run_connected([&](cofab::session dialled, cofab::session accepted) -> task<> {
    const cofab::stream a(dialled);
    const cofab::stream b(accepted);
    const std::string there = text_of((3 * MiB) + 1, 1);
    const std::string back = text_of(2 * MiB, 2);
    const std::array halves{spawn(on.client, write_and_shut(a, there)), spawn(on.server, read_to_end(b, there)),
                            spawn(on.client, read_to_end(a, back + "last"))};
    co_await asio::async_write(b, asio::buffer(back), asio::use_awaitable);
    CHECK(co_await halves[1].result() == success);
    CHECK(co_await error_of(a.async_write_some(asio::buffer(back))) == asio::error::broken_pipe);
    co_await write_and_shut(b, "last");
    for (const pending& next : halves) CHECK(co_await next.result() == success);
  });
}

TEST_CASE("stream: a read that times out loses nothing, and a lost session is not an end of file") {
  stage on;
  on.run_connected([&](cofab::session dialled, cofab::session accepted) -> task<> {
    const cofab::stream a(dialled);
    cofab::stream b(accepted);
    std::string text(8, ' ');
    CHECK(co_await error_of(b.async_read_some(asio::buffer(text), cofab::within(2ms))) == errc::timed_out);
    CHECK(co_await a.async_write_some(asio::const_buffer()) == 0);
    const std::array parts{asio::buffer("one\n", 4), asio::buffer("two\n", 4)};
    co_await asio::async_write(a, parts, asio::use_awaitable);
    CHECK(co_await b.async_read_some(asio::buffer(text, 3)) == 3);
    std::string line;
    co_await asio::async_read_until(b, asio::dynamic_buffer(line), "o\n", asio::use_awaitable);
    CHECK(line == "\ntwo\n");
    dialled.abort();
    CHECK(co_await error_of(b.async_read_some(asio::buffer(text))) == errc::peer_lost);
  });
}

#ifdef COFAB_TEST_OPENSSL
/// Gives the server a new self-signed certificate, and makes the client trust only that.
void certify(asio::ssl::context& server, asio::ssl::context& client) {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"),
                                                                EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(X509_new(), X509_free);
  X509_gmtime_adj(X509_getm_notBefore(certificate.get()), -60);
  X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600);
  X509_NAME* const name = X509_get_subject_name(certificate.get());
  X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, reinterpret_cast<const unsigned char*>("test"), -1, -1, 0);
  X509_set_issuer_name(certificate.get(), name);
  X509_set_pubkey(certificate.get(), key.get());
  REQUIRE(X509_sign(certificate.get(), key.get(), nullptr) != 0);
  SSL_CTX_use_certificate(server.native_handle(), certificate.get());
  SSL_CTX_use_PrivateKey(server.native_handle(), key.get());
  X509_STORE_add_cert(SSL_CTX_get_cert_store(client.native_handle()), certificate.get());
  client.set_verify_mode(asio::ssl::verify_peer);
}

task<> talk_securely(cofab::session over, asio::ssl::context& context, asio::ssl::stream_base::handshake_type role) {
  asio::ssl::stream<cofab::stream> secure(over, context);
  co_await secure.async_handshake(role, asio::use_awaitable);
  const std::string text = text_of(MiB, 3);
  std::string heard(text.size(), ' ');
  const pending sent;
  asio::async_write(secure, asio::buffer(text), sent.token());
  co_await asio::async_read(secure, asio::buffer(heard), asio::use_awaitable);
  CHECK(co_await sent.result() == success);
  CHECK((heard == text));
  co_await secure.async_shutdown(asio::use_awaitable);
}
#endif

TEST_CASE("stream: TLS shakes hands, talks both ways at once and shuts down") {
#ifdef COFAB_TEST_OPENSSL
  asio::ssl::context of_server(asio::ssl::context::tlsv13_server);
  asio::ssl::context of_client(asio::ssl::context::tlsv13_client);
  certify(of_server, of_client);
  stage on;
  on.run_connected([&](cofab::session dialled, cofab::session accepted) -> task<> {
    const pending serving = spawn(on.server, talk_securely(accepted, of_server, asio::ssl::stream_base::server));
    co_await talk_securely(dialled, of_client, asio::ssl::stream_base::client);
    CHECK(co_await serving.result() == success);
  });
#else
  skip("OpenSSL is missing");
#endif
}

}  // namespace
}  // namespace test
