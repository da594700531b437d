// What a test knows of the machine that it runs on. No Asio, so it is quick to compile.
#pragma once

#include <doctest/doctest.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "support/pattern.hpp"

/// Ends the test and counts it as skipped. Not for use inside a coroutine.
#define SKIP_UNLESS(condition, reason) \
  if (!(condition)) return ::test::skip(reason)

namespace test {

using namespace std::chrono_literals;

constexpr std::size_t KiB = 1024;
constexpr std::size_t MiB = 1024 * KiB;

void skip(const std::string& reason);

/// Empty if unset.
std::string variable(const char* name);

/// COFAB_TEST_HOST, and the same with port 0.
std::string host();
std::string any_port();
/// The provider that a session on `host()` gets.
std::string provider();
/// Whether sessions are on connectionless endpoints; and whether each is one TCP stream, which a relay can carry.
bool connectionless();
bool one_stream();
/// Whether sessions are on shared memory; and whether they are on queue pairs, whose posts a test can refuse.
bool on_ring();
bool makes_posts();
/// Whether sessions are connectionless and yet have rails.
bool direct_rails();
/// Whether sessions are on an RDMA device.
bool on_device();
/// Whether a stranger can open a TCP connection to a listener.
bool listens_on_tcp();
/// Whether the machine is emulated, and so slow.
bool emulated();
bool sanitized();

/// `full` on a real machine and `small` under emulation.
std::size_t scaled(std::size_t full, std::size_t small);
/// The same for a number of sessions or runtimes to open, which takes milliseconds on some connectionless providers.
std::size_t openings(std::size_t full, std::size_t small);
/// A time limit, lengthened under emulation.
std::chrono::milliseconds patient(std::chrono::milliseconds limit);

[[nodiscard]] bool contains(std::string_view text, std::string_view part);

std::size_t open_descriptors();
std::size_t resident_bytes();
std::size_t mapped_bytes();
/// User and system time of this process.
std::chrono::microseconds cpu_time();

/// Sets or unsets an environment variable for as long as it lives.
class scoped_variable {
 public:
  scoped_variable(std::string name, const std::optional<std::string>& value);
  scoped_variable(const scoped_variable&) = delete;
  scoped_variable& operator=(const scoped_variable&) = delete;
  ~scoped_variable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

/// Takes away the secret that the suite is given on RDMA devices, and lets runtimes do without one if `trusting`.
struct without_secret {
  explicit without_secret(bool trusting = true) : trust("COFAB_TRUST_NETWORK", trusting ? "1" : "0") {}

  scoped_variable secret{"COFAB_SECRET", std::nullopt};
  scoped_variable trust;
};

/// A file in a directory of its own, removed with it.
class temporary_file {
 public:
  explicit temporary_file(std::string_view contents);
  temporary_file(const temporary_file&) = delete;
  temporary_file& operator=(const temporary_file&) = delete;
  ~temporary_file();

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// If the program is started with `--role NAME ARGUMENT...`, it runs this in place of the tests.
struct role {
  role(const char* name, int (*body)(const std::vector<std::string>& arguments));
};

}  // namespace test

template <>
struct doctest::StringMaker<std::error_code> {
  static String convert(const std::error_code& code) { return (code ? code.message() : "success").c_str(); }
};
