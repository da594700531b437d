#include "support/environment.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "support/sanitizer.hpp"

namespace test {
namespace {

void set_variable(const std::string& name, const std::optional<std::string>& value) {
  value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
}

}  // namespace

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value ? value : "";
}

std::string host() { return variable("COFAB_TEST_HOST").empty() ? "127.0.0.1" : variable("COFAB_TEST_HOST"); }
std::string any_port() { return host() + ":0"; }
std::string provider() { return variable("COFAB_PROVIDER").empty() ? "tcp" : variable("COFAB_PROVIDER"); }
bool one_stream() { return provider() == "tcp" && !connectionless(); }
bool on_ring() { return provider() == "shm"; }
bool makes_posts() { return !connectionless() && !on_ring(); }
bool direct_rails() {
  return connectionless() && (provider().starts_with("verbs") || variable("COFAB_TEST_EFA_RAILS") == "1");
}
bool on_device() { return provider().starts_with("verbs") || provider() == "efa"; }
bool listens_on_tcp() { return provider() != "verbs" || connectionless(); }

bool connectionless() {
  const std::string kind = variable("COFAB_ENDPOINTS");
  if (on_ring()) return false;
  return kind.empty() ? provider() != "tcp" && provider() != "verbs" : kind != "connected";
}

bool emulated() { return variable("COFAB_TEST_EMULATED") == "1"; }

bool sanitized() {
#if defined(COFAB_ADDRESS_SANITIZER) || defined(__SANITIZE_THREAD__)
  return true;
#else
  return false;
#endif
}

std::size_t scaled(std::size_t full, std::size_t small) { return emulated() ? small : full; }
std::size_t openings(std::size_t full, std::size_t small) {
  return scaled(connectionless() ? std::max(full / 50, small) : full, small);
}
std::chrono::milliseconds patient(std::chrono::milliseconds limit) { return emulated() ? 4 * limit : limit; }

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::size_t open_descriptors() {
  return static_cast<std::size_t>(std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd")));
}

std::size_t resident_bytes() {
  std::size_t total = 0;
  std::size_t resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * static_cast<std::size_t>(::getpagesize());
}

std::size_t mapped_bytes() {
  std::size_t total = 0;
  std::ifstream("/proc/self/statm") >> total;
  return total * static_cast<std::size_t>(::getpagesize());
}

std::chrono::microseconds cpu_time() {
  rusage used{};
  ::getrusage(RUSAGE_SELF, &used);
  return std::chrono::seconds(used.ru_utime.tv_sec + used.ru_stime.tv_sec) +
         std::chrono::microseconds(used.ru_utime.tv_usec + used.ru_stime.tv_usec);
}

scoped_variable::scoped_variable(std::string name, const std::optional<std::string>& value) : name_(std::move(name)) {
  if (const char* const now = std::getenv(name_.c_str())) before_ = now;
  set_variable(name_, value);
}

scoped_variable::~scoped_variable() { set_variable(name_, before_); }

temporary_file::temporary_file(std::string_view contents)
    : path_(std::filesystem::temp_directory_path() / "cofab-XXXXXX") {
  if (!::mkdtemp(path_.data())) throw std::system_error(errno, std::generic_category(), "mkdtemp");
  path_ += "/file";
  std::ofstream(path_, std::ios::binary) << contents;
}

temporary_file::~temporary_file() {
  std::error_code ignored;
  std::filesystem::remove_all(std::filesystem::path(path_).parent_path(), ignored);
}

}  // namespace test
