// Serves the files under a directory. Each call reads one block through io_uring into registered memory, and writes it
// into memory that the client lent. A client keeps several calls in flight, so disk and network overlap on one thread.
//
//   export COFAB_SECRET=...  (for both; or serve with --public)
//   file_server serve /srv/models --listen 127.0.0.1:7471
//   file_server get 127.0.0.1:7471 llama/weights.bin weights.bin
#include "service.hpp"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sodium.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <CLI/CLI.hpp>
#include <asio/experimental/awaitable_operators.hpp>

#include <filesystem>

namespace {

namespace rpc = cofab::rpc;
using namespace std::chrono_literals;

constexpr std::size_t block_size = std::size_t{256} << 10U;
constexpr std::size_t server_blocks = 24;
constexpr std::size_t client_blocks = 8;
constexpr auto call_limit = 30s;

/// Tells one state of a file from another, so that a download never mixes two.
struct file_version {
  std::uint64_t size;
  std::uint64_t inode;
  std::int64_t changed_seconds;
  std::int64_t changed_nanoseconds;
  bool operator==(const file_version&) const = default;
};

struct block_request {
  file_version version;
  std::uint64_t offset;
  std::string path;
};

using checksum = std::array<unsigned char, crypto_generichash_BYTES>;

checksum checksum_of(std::span<const std::byte> bytes) {
  checksum sum{};
  crypto_generichash(sum.data(), sum.size(), reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
                     nullptr, 0);
  return sum;
}

constexpr rpc::method<std::string, file_version> stat_file("stat", rpc::repeat::safe);
constexpr rpc::method<block_request, checksum> read_block("read", rpc::repeat::safe);

[[noreturn]] void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

/// A status's text is for the client. That of any other exception stays in the server's log.
[[noreturn]] void refuse(const std::string& why) { throw rpc::status(std::errc::invalid_argument, why); }

file_version version_of(asio::random_access_file& file) {
  struct stat facts{};
  if (::fstat(file.native_handle(), &facts) != 0) throw_errno("cannot examine the file");
  if (!S_ISREG(facts.st_mode)) refuse("that is not a regular file");
  return {static_cast<std::uint64_t>(facts.st_size), facts.st_ino, facts.st_ctim.tv_sec, facts.st_ctim.tv_nsec};
}

class file_service {
 public:
  file_service(const cofab::runtime& runtime, const std::string& root)
      : root_(runtime.get_executor()), blocks_(runtime, block_size, server_blocks) {
    const int directory = ::open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0) throw_errno(fmt::format("cannot serve {:?}", root));
    root_.assign(directory);
  }

  asio::awaitable<file_version> stat(std::string path) {
    asio::random_access_file file = open(path);
    co_return version_of(file);
  }

  /// Fills the piece that the caller lent.
  asio::awaitable<checksum> read(rpc::call call, block_request request) {
    const cofab::region block = (co_await blocks_.async_acquire()).slice(0, call.piece_size(0));
    asio::random_access_file file = open(request.path);
    require_version(file, request.version);
    ::fcntl(file.native_handle(), F_SETFL, 0);  // With O_NONBLOCK, io_uring need not wait for the disk.
    const asio::mutable_buffer into(block.bytes().data(), block.size());
    co_await asio::async_read_at(file, request.offset, into, asio::use_awaitable);
    require_version(file, request.version);
    co_await call.async_write(block, 0, 0);
    co_return checksum_of(block.bytes());
  }

 private:
  // The kernel confines the path, links included, so there is no gap between a check and the opening.
  asio::random_access_file open(const std::string& path) {
    if (path.find('\0') != std::string::npos) refuse("a path cannot hold a null byte");
    open_how how{};
    how.flags = O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK;  // Opening a FIFO must not stop the loop.
    how.resolve = RESOLVE_BENEATH | RESOLVE_NO_MAGICLINKS;
    long file = -1;
    // A rename anywhere on the host, while the kernel follows "..", makes it ask for another try.
    for (int tries = 0; tries < 256; ++tries) {
      file = ::syscall(SYS_openat2, root_.native_handle(), path.c_str(), &how, sizeof how);
      if (file >= 0 || errno != EAGAIN) break;
    }
    if (file < 0 && errno == EXDEV) refuse("that path leads outside the served directory");
    if (file < 0) throw_errno("cannot open the file");
    return {root_.get_executor(), static_cast<int>(file)};
  }

  static void require_version(asio::random_access_file& file, const file_version& expected) {
    if (version_of(file) != expected) refuse("the file changed during the download");
  }

  asio::posix::stream_descriptor root_;
  cofab::pool blocks_;
};

asio::awaitable<void> serve(cofab::runtime runtime, std::string root, std::string address) {
  const auto files = std::make_shared<file_service>(runtime, root);
  const rpc::server server(runtime, {.max_handlers_per_session = client_blocks});
  server.add(stat_file, [files](std::string path) { return files->stat(std::move(path)); });
  server.add(read_block, [files](rpc::call call, block_request request) {
    return files->read(std::move(call), std::move(request));
  });
  co_await service::serve(runtime, server, address);
}

struct download {
  rpc::channel server;
  std::string path;
  file_version version;
  asio::random_access_file output;
  std::uint64_t requested = 0;
  std::uint64_t stored = 0;
  std::exception_ptr first_failure = nullptr;

  /// Fetches with each block of `buffers` at once. The first failure cancels the rest.
  asio::awaitable<void> fetch_with_all(cofab::region buffers) {
    using namespace asio::experimental::awaitable_operators;
    if (buffers.size() == block_size) co_return co_await fetch_with(buffers);
    const std::size_t half = buffers.size() / 2;
    try {
      co_await (fetch_with_all(buffers.slice(0, half)) && fetch_with_all(buffers.slice(half, half)));
    } catch (...) {  // The others' cancellations would hide the cause.
      if (!first_failure) throw;
      std::rethrow_exception(first_failure);
    }
  }

  asio::awaitable<void> fetch_with(cofab::region buffer) try {
    while (requested < version.size) {
      const block_request request{version, requested, path};
      const cofab::region block = buffer.slice(0, std::min(block_size, version.size - requested));
      requested += block.size();
      const auto expected =
          co_await server.async_call(read_block, request, rpc::loan(block), cofab::within(call_limit));
      if (checksum_of(block.bytes()) != expected) {
        throw std::runtime_error(fmt::format("the checksum is wrong for the block at {}", request.offset));
      }
      const asio::const_buffer from(block.bytes().data(), block.size());
      co_await asio::async_write_at(output, request.offset, from, asio::use_awaitable);
      count_stored(block.size());
    }
  } catch (...) {
    if (!first_failure) first_failure = std::current_exception();
    throw;
  }

  void count_stored(std::size_t bytes) {
    const bool terminal = ::isatty(STDERR_FILENO) != 0;
    const std::uint64_t steps = terminal ? 100 : 10;
    const std::uint64_t before = std::exchange(stored, stored + bytes);
    if (stored * steps / version.size == before * steps / version.size) return;
    fmt::print(stderr, "{:3}% of {} bytes{}", stored * 100 / version.size, version.size,
               terminal && stored != version.size ? '\r' : '\n');
  }
};

asio::awaitable<void> get(cofab::runtime runtime, std::string address, std::string path, std::string destination) {
  const rpc::channel server = service::dial(runtime, address);
  const auto version = co_await server.async_call(stat_file, path, cofab::within(call_limit));

  // The destination is replaced only by a whole, checked file.
  const std::string partial = fmt::format("{}.{}.part", destination, ::getpid());
  const int output = ::open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (output < 0) throw_errno(fmt::format("cannot create {:?}", partial));
  try {
    download job{server, path, version, {runtime.get_executor(), output}};
    co_await job.fetch_with_all(runtime.allocate(client_blocks * block_size, cofab::access::remote_write));
    job.output.sync_data();
    std::filesystem::rename(partial, destination);
  } catch (...) {
    ::unlink(partial.c_str());
    throw;
  }
  fmt::print("{} bytes, every block's checksum matches\n", version.size);
}

}  // namespace

int main(int argc, char** argv) try {
  std::string address = "127.0.0.1:7471";
  std::string path;
  std::string destination;
  CLI::App app("Serves files by remote writes, and fetches them");
  app.require_subcommand(1);
  CLI::App& serving = *app.add_subcommand("serve", "Serve the files under a directory until SIGTERM");
  serving.add_option("root", path, "The directory")->required();
  serving.add_option("--listen", address, "HOST:PORT")->capture_default_str();
  service::admission admitted(serving);  // NOLINT(misc-const-correctness): the parser writes to it
  CLI::App& getting = *app.add_subcommand("get", "Fetch a file");
  getting.add_option("server", address, "HOST:PORT")->required();
  getting.add_option("path", path, "The file, relative to the server's root")->required();
  getting.add_option("destination", destination, "Where to put it")->required();
  CLI11_PARSE(app, argc, argv);

  if (sodium_init() < 0) throw std::runtime_error("libsodium did not start");
  asio::io_context io{1};
  const cofab::runtime runtime{io, admitted.options()};
  service::run(io, serving ? serve(runtime, path, address) : get(runtime, address, path, destination));
} catch (const std::exception& failure) {
  std::cerr << "file_server: " << failure.what() << '\n';
  return 1;
}
