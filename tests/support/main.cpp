// Runs the tests with a time limit on each, and counts the skipped ones.
#define DOCTEST_CONFIG_IMPLEMENT
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <map>

#include "support/environment.hpp"

namespace {

struct tally {
  int passed = 0;
  int failed = 0;
  int skipped = 0;
  bool skipping = false;
  const char* running = "";
} counts;

auto& roles() {
  static std::map<std::string, int (*)(const std::vector<std::string>&)> known;
  return known;
}

struct counter final : doctest::IReporter {
  explicit counter(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& test) override {
    counts.running = test.m_name;
    counts.skipping = false;
    ::alarm(test::emulated() ? 400 : 150);
  }

  void test_case_end(const doctest::CurrentTestCaseStats& result) override {
    ::alarm(0);
    ++(!result.testCaseSuccess ? counts.failed : counts.skipping ? counts.skipped : counts.passed);
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*failure*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
};

}  // namespace

REGISTER_LISTENER("counter", 1, counter);

void test::skip(const std::string& reason) {
  counts.skipping = true;
  std::cout << "SKIP " << counts.running << ": " << reason << '\n';
}

test::role::role(const char* name, int (*body)(const std::vector<std::string>&)) { roles()[name] = body; }

int main(int argc, char** argv) {
  std::cout << std::unitbuf;
  if (argc > 2 && std::string_view(argv[1]) == "--role") return roles().at(argv[2])({argv + 3, argv + argc});
  // Every peer of a test is on this host, and it is the provider that is under test.
  if (!test::on_ring()) ::setenv("COFAB_SAME_HOST", "0", 0);
  // doctest names the test that a SIGABRT ends.
  (void)std::signal(SIGALRM, [](int) { std::abort(); });
  const int status = doctest::Context(argc, argv).run();
  std::cout << counts.passed << " passed, " << counts.failed << " failed, " << counts.skipped << " skipped\n";
  return status;
}
