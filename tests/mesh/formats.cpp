// Host files, and the bytes of the mesh's messages.
#include <list>
#include <sstream>

#include <cofab/error.hpp>
#include <cofab/hosts.hpp>

#include <fmt/format.h>

#include "mesh/launcher.hpp"
#include "mesh/wire.hpp"
#include "support/stage.hpp"

namespace test {
namespace {

namespace wire = cofab::detail::mesh_wire;
using cofab::detail::protocol::violation;

std::string listed(std::string_view text) { return fmt::format("{}", fmt::join(cofab::parse_hosts(text), " ")); }

template <class Read>
std::string complaint(Read read) {
  try {
    read();
  } catch (const cofab::error& failure) {
    CHECK(failure.code() == std::error_code(cofab::errc::invalid_host_file));
    return failure.what();
  }
  return "accepted";
}

using cofab::detail::round_kind;

std::string hex(std::span<const std::byte> bytes) { return fmt::format("{:02x}", fmt::join(bytes, "")); }

const wire::hello greeting{
    .size = 3, .from = 1, .to = 2, .incarnation = 0x0102030405060708, .list = wire::digest_of({"a:1", "b:2", "c:3"})};

TEST_CASE("a host file is read as people write it") {
  for (const char* text : {"a\nb:9000\n", "a\r\nb:9000", "a\rb:9000\r", "# two\n\n  a  # first\n\t\n\tb:9000\t\n",
                           "a, b:9000,", "A slots=1\nB:9000 SLOTS = 1 max-slots=4", "me@a\nme@b:9000#x"}) {
    CAPTURE(text);
    CHECK(listed(text) == "a:7471 b:9000");
  }
  CHECK(listed("a slots=2\nb:9000 slots=2") == "a:7471 a:7472 b:9000 b:9001");
  CHECK(listed("a max_slots=2") == "a:7471 a:7472");
  CHECK(listed("a\nb\na\nb\nA") == "a:7471 b:7471 a:7472 b:7472 a:7473");
  CHECK(listed("10.0.0.1\n[::1]\n[fd00::2]:9000\nfd00::3") == "10.0.0.1:7471 [::1]:7471 [fd00::2]:9000 [fd00::3]:7471");
  CHECK(listed("\xef\xbb\xbf[FD00:0::1]\nfd00::1") == "[fd00::1]:7471 [fd00::1]:7472");
  CHECK(cofab::parse_hosts("a", 9) == std::vector<std::string>{"a:9"});
  CHECK(cofab::parse_hosts("a slots=16384").size() == 16'384);

  const temporary_file saved_on_windows("\xef\xbb\xbfnode1\r\nnode2\r\n");
  CHECK(cofab::read_host_file(saved_on_windows.path()) == std::vector<std::string>{"node1:7471", "node2:7471"});
}

TEST_CASE("what is ambiguous or wrong in a host file is refused with its line and the remedy") {
  const std::initializer_list<std::pair<const char*, const char*>> cases{
      {"b:4", "slots=4"},
      {"b 9000", "host:9000"},
      {"fd00::1:9000", "[address]:port"},
      {"b c", "more than one host"},
      {"b:9000;c:9000", "semicolon"},
      {"\"b:9000\"", "quotation mark"},
      {"b:", "port"},
      {"b:0", "port"},
      {"b:65536", "port"},
      {"b:65535 slots=2", "above 65535"},
      {"b slots=0", "from 1 up"},
      {"b slots=two", "from 1 up"},
      {"b slots=99999999999999999999", "from 1 up"},
      {"b slots=16384", "limit of 16384"},
      {"b slots=1 slots=2", "twice"},
      {"b slots=3 max_slots=2", "more slots"},
      {"b port=9000", "other than slots="},
      {"slots=2", "no host"},
      {"A:7471", "as line 2 does"},
      {"node[1-4]", "scontrol"},
      {"010.0.0.1", "leading zeros"},
      {"10.1", "four numbers"},
      {"0x7f.1", "four numbers"},
      {"[::1]:9000,[0:0::1]:9000", "its own port"},
      {"0.0.0.0", "wildcard"},
      {":9000", "host name"},
      {"[b]:9000", "host name"},
      {"b\x1b", "\\x1b"},
  };
  for (const auto& [line, remedy] : cases) {
    const std::string text =
        complaint([entry = line] { cofab::parse_hosts(fmt::format("# x\r\na\r\n\r\n{}", entry)); });
    CAPTURE(text);
    CHECK(contains(text, "line 4"));
    CHECK(contains(text, remedy));
  }
}

TEST_CASE("a host file that is empty, missing, UTF-16 or endless is refused") {
  CHECK(contains(complaint([] { cofab::parse_hosts("# nothing\n"); }), "no host"));
  const temporary_file wide(std::string_view("\xff\xfex\0", 4));
  CHECK(contains(complaint([&] { cofab::read_host_file(wide.path()); }), "UTF-16"));
  CHECK(contains(complaint([&] { cofab::read_host_file(wide.path() + ".absent"); }), ".absent"));
  CHECK(contains(complaint([] { cofab::read_host_file("/dev/zero"); }), "limit"));
}

/// What the launchers' variables, as NAME=VALUE with spaces between, come to.
std::string job_under(const std::string& variables) {
  std::list<scoped_variable> set;
  std::istringstream words(variables);
  for (std::string word; words >> word;)
    set.emplace_front(word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  const auto found = cofab::detail::launcher::innermost_job();
  if (!found) return "none";
  if (found->by == cofab::detail::launcher::channel::pmix) return "pmix";
  return fmt::format("{} of {} at {}:{}", found->rank, found->size, found->place.host, found->place.port);
}

TEST_CASE("the innermost launcher gives the ranks, and they meet on a port that no launcher uses") {
  const std::string srun =
      "SLURM_JOB_ID=1 SLURM_STEP_ID=2 SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 ";
  const std::string torch = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500 ";
  const std::initializer_list<std::pair<std::string, const char*>> cases{
      {"RANK=3", "none"},
      {srun, "1 of 2 at n1:20103"},
      {srun + "PMI_RANK=5 PMI_SIZE=8", "5 of 8 at n1:20103"},
      {srun + "PMI_RANK=5 PMI_SIZE=8 PMI_FD=999 MPI_LOCALNRANKS=4", "5 of 8 at n1:20103"},
      {srun + "PMI_RANK=0 PMI_SIZE=1", "1 of 2 at n1:20103"},
      {torch, "5 of 8 at head:22497"},
      {srun + torch, "5 of 8 at head:22497"},
      {srun + "RANK=0 WORLD_SIZE=1 MASTER_ADDR=head MASTER_PORT=29500", "1 of 2 at n1:20103"},
      {srun + torch + "PMIX_NAMESPACE=slurm.pmix.1.2", "5 of 8 at head:22497"},
      {srun + torch + "PMIX_NAMESPACE=77", "pmix"},
      {srun + torch + "PMIX_NAMESPACE=77 TORCHELASTIC_RUN_ID=none", "5 of 8 at head:22497"},
      {srun + "PMIX_NAMESPACE=slurm.pmix.1.2 PMI_RANK=1 PMI_SIZE=2", "pmix"},
      {srun + "PMIX_NAMESPACE=slurm.pmix.1.0", "1 of 2 at n1:20103"},
      {srun + "SLURM_STEP_RESV_PORTS=12000-12002 PMI_CONTROL_PORT=12000", "1 of 2 at n1:12002"},
      {srun + "SLURM_STEP_RESV_PORTS=12000-12001 PMI_CONTROL_PORT=12000,12001", "1 of 2 at n1:20103"},
      {srun + "MASTER_PORT=20103", "1 of 2 at n1:21100"},
  };
  for (const auto& each : cases) CHECK_MESSAGE(job_under(each.first) == each.second, each.first);
  CHECK(contains(refusal_of([&] { job_under(torch + "RANK=8"); }).text, "RANK=\"8\""));
}

TEST_CASE("the mesh's messages keep their bytes") {
  const std::initializer_list<std::pair<wire::any, const char*>> golden{
      {greeting, "016d6573680300000001000000020000000807060504030201dd1cc172df82727624c8cd87a8048bc4"},
      {wire::keep{}, "02"},
      {wire::contribution{0x0102, round_kind::barrier, {}}, "030201000000000000000000000000000000"},
      {wire::contribution{7, round_kind::all_gather, {std::byte{0xab}, std::byte{0xcd}}, 9},
       "030700000000000000090000000000000001abcd"},
      {wire::new_epoch{0x0102, "a\n"}, "0402010000000000000200613f"},
      {wire::landed{1, 2, 3}, "07010000000000000002000000000000000300000000000000"},
      {wire::contribution{1, round_kind::broadcast,
                          wire::encode_terms({.root = 2, .size = 1, .enclosed = {std::byte{0xab}}})},
       "030100000000000000000000000000000002"
       "02000000010000000000000000000000ab"},
      {wire::goodbye{true}, "0501"},
  };
  for (const auto& [message, expected] : golden) {
    const wire::bytes encoded = wire::encode(message);
    CHECK(hex(encoded) == expected);
    CHECK(hex(wire::encode(wire::decode(encoded))) == expected);
  }
}

TEST_CASE("a mesh message that is short, long or unknown is refused") {
  for (const wire::any& message : std::initializer_list<wire::any>{
           greeting, wire::keep{}, wire::contribution{}, wire::new_epoch{}, wire::goodbye{}, wire::landed{}}) {
    wire::bytes encoded = wire::encode(message);
    for (std::size_t size = 0; size < encoded.size(); ++size) {
      CHECK_THROWS_AS(wire::decode(std::span(encoded).first(size)), violation);
    }
    encoded.emplace_back();
    CHECK_THROWS_AS(wire::decode(encoded), violation);
  }
  CHECK_THROWS_AS(wire::decode(wire::bytes{std::byte{8}}), violation);
  CHECK_THROWS_AS(wire::decode(wire::bytes{std::byte{5}, std::byte{2}}), violation);
  const wire::contribution oversized{0, round_kind::all_gather, wire::bytes(wire::max_value_size + 1)};
  CHECK_THROWS_AS(wire::decode(wire::encode(oversized)), violation);
  const wire::contribution cut{0, round_kind::broadcast, wire::encode_terms({.size = 2, .enclosed = wire::bytes(1)})};
  CHECK_THROWS_AS(wire::decode(wire::encode(cut)), violation);
  wire::bytes no_descriptor(40);
  no_descriptor[0] = std::byte{6};
  CHECK_THROWS_AS(wire::decode(no_descriptor), violation);
  wire::bytes escape = wire::encode(wire::new_epoch{1, "a"});
  escape.back() = std::byte{0x1b};
  CHECK_THROWS_AS(wire::decode(escape), violation);
}

TEST_CASE("a greeting is judged by size, list and ranks") {
  wire::hello ours = greeting;
  ours.from = 2;
  const auto judged = [&](auto change) {
    wire::hello theirs = greeting;
    change(theirs);
    const wire::bytes encoded = wire::encode(theirs);
    return wire::objection(ours, std::get<wire::hello>(wire::decode(encoded)));
  };
  CHECK(judged([](wire::hello&) {}).empty());
  CHECK(contains(judged([](wire::hello& m) { m.size = 4; }), "4 members"));
  CHECK(contains(judged([](wire::hello& m) { m.list = wire::digest_of({"b:2", "a:1", "c:3"}); }), "another list"));
  CHECK(contains(judged([](wire::hello& m) { m.from = 3; }), "rank 3 of 3"));
  CHECK(contains(judged([](wire::hello& m) { m.from = 2; }), "too claims"));
  CHECK(contains(judged([](wire::hello& m) { m.to = 0; }), "for rank 0"));
}

}  // namespace
}  // namespace test
