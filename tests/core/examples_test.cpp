// The README's program and the small examples do what they say.
#include "programs.hpp"
#include "support/environment.hpp"
#include "support/own_network.hpp"
#include "support/process.hpp"

using namespace test;

TEST_CASE("the README's program runs unchanged") {
  if (!in_own_network()) return;
  const scoped_variable any_provider("COFAB_PROVIDER", "");
  const process server({README_PROGRAM});
  // It does not say when it is listening, so the client is the probe.
  outcome client{1, "refused"};
  while (contains(client.output, "refused")) client = run_program({ECHO_EXAMPLE, "127.0.0.1:7471", "hello"});
  CHECK(client.output == "hello\n");
}

TEST_CASE("the echo example echoes") {
  process server({ECHO_EXAMPLE, "--listen", any_port()});
  const std::string address = server.read_line().substr(std::string_view("listening on ").size());
  const outcome client = run_program({ECHO_EXAMPLE, address, "one", "two"});
  CHECK(client.status == 0);
  CHECK(client.output == "one\ntwo\n");
}

TEST_CASE("the remote_write example lands its bytes") {
  const outcome done = run_program({REMOTE_WRITE_EXAMPLE, any_port()});
  CHECK(done.status == 0);
  CHECK_MESSAGE(done.output.starts_with("1048576 of 1048576 bytes arrived over " + provider()), done.output);
}
