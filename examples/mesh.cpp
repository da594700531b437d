// Every rank registers one buffer, echoes with every peer, writes into every peer, and checks every byte.
//
//   mesh [--ranks N] [--host ADDRESS]      N processes on this host
//   mesh --rank R --hosts HOST:PORT,...    one rank of a list; start the others in any order
//   mpirun -n N mesh                       one rank of a job; or mpiexec, srun or torchrun --no-python
#include <cofab/cofab.hpp>

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <CLI/CLI.hpp>

#include <iostream>
#include <random>
#include <set>
#include <thread>

using namespace std::chrono_literals;

namespace {

std::byte pattern(unsigned writer, unsigned target, std::size_t offset) {
  const std::uint64_t mixed = ((offset << 28U) + (writer << 14U) + target + 1) * 0x9e3779b97f4a7c15;
  return static_cast<std::byte>(mixed >> 56U);
}

asio::awaitable<void> answer_echoes(cofab::session peer, unsigned echoes) {
  for (unsigned i = 0; i < echoes; ++i) {
    const cofab::message message = co_await peer.async_receive();
    co_await peer.async_send(message.bytes());
  }
}

asio::awaitable<void> ask_echoes(cofab::session peer, unsigned echoes) {
  for (unsigned i = 0; i < echoes; ++i) {
    const std::string text = fmt::format("echo {}", i);
    co_await peer.async_send(text);
    const cofab::message reply = co_await peer.async_receive();
    if (reply.text() != text) throw std::runtime_error("an echo came back changed");
  }
}

asio::awaitable<void> exercise(cofab::runtime runtime, cofab::mesh mesh, std::size_t size) {
  const unsigned self = mesh.rank();
  const unsigned ranks = mesh.size();
  const unsigned echoes = std::max(200 / ranks, 2U);

  // A slot for each rank to write to. This rank's own is what it writes from.
  const cofab::region buffer = runtime.allocate(ranks * size, cofab::access::remote_write);
  const cofab::region source = buffer.slice(self * size, size);
  const auto descriptors = co_await mesh.async_all_gather(buffer.remote().encode(), cofab::within(60s));

  std::vector<std::string> rows(ranks);
  for (unsigned step = 1; step < ranks; ++step) {
    // Each rank asks the one `step` after it and answers the one `step` before. A pair's lower rank asks on lane 0 and
    // its higher on lane 1, so that questions and answers cannot mix.
    const unsigned next = (self + step) % ranks;
    const unsigned previous = (self + ranks - step) % ranks;
    const cofab::session asking = co_await mesh.async_wait_peer(previous, cofab::within(10s));
    const cofab::session peer = co_await mesh.async_wait_peer(next, cofab::within(10s));
    asio::co_spawn(mesh.get_executor(), answer_echoes(asking.lane(previous < self ? 0 : 1), echoes), asio::detached);
    auto began = runtime.now();
    co_await ask_echoes(peer.lane(self < next ? 0 : 1), echoes);
    const std::chrono::duration<double, std::micro> round_trip = (runtime.now() - began) / echoes;

    const std::span<std::byte> bytes = source.bytes();
    for (std::size_t at = 0; at < size; ++at) bytes[at] = pattern(self, next, at);
    began = runtime.now();
    co_await peer.async_write(source, cofab::remote_region::decode(descriptors[next]).slice(self * size, size));
    const std::chrono::duration<double, std::micro> writing = runtime.now() - began;
    rows[next] = fmt::format("{:>4} {:>10.1f} us {:>9.1f} MB/s", next, round_trip.count(),
                             static_cast<double>(size) / writing.count());
  }
  co_await mesh.async_barrier();  // After it, every rank's writes have landed.

  std::string report = fmt::format("rank {} of {}\npeer    round trip      bandwidth  verified\n", self, ranks);
  bool all_right = true;
  for (unsigned writer = 0; writer < ranks; ++writer) {
    if (writer == self) continue;
    const std::span<const std::byte> slot = buffer.slice(writer * size, size).bytes();
    std::size_t right = 0;
    while (right < size && slot[right] == pattern(writer, self, right)) ++right;
    all_right = all_right && right == size;
    report += fmt::format("{}  {}\n", rows[writer], right == size ? "yes" : fmt::format("NO, at byte {}", right));
  }
  const cofab::session after = mesh.peer((self + 1) % ranks).lane(2);
  const cofab::runtime_stats stats = runtime.stats();
  report += fmt::format("provider {}, event loop {}, domains {}, registrations {}\n\n", after.provider(),
                        stats.event_loop, stats.domains, stats.registrations);

  if (self != 0) co_await mesh.peer(self - 1).lane(2).async_receive();
  std::cout << report << std::flush;
  co_await after.async_send("your turn");
  co_await mesh.async_barrier();
  co_await mesh.async_close();
  if (!all_right) throw std::runtime_error("some bytes did not arrive as they were written");
}

/// Runs one rank, and returns its exit status.
int run_rank(std::size_t size, const std::function<cofab::mesh(const cofab::runtime&)>& join,
             const cofab::options& settings = {}) try {
  asio::io_context io{1};
  const cofab::runtime runtime{io, settings};
  const cofab::mesh mesh = join(runtime);
  if (mesh.size() < 2) throw std::runtime_error("it takes at least two ranks");

  int status = 0;
  asio::signal_set signals(io, SIGINT, SIGTERM);
  signals.async_wait([&](std::error_code cancelled, int signal) {
    if (!cancelled) status = 128 + signal;
    mesh.abort();  // Whichever way this rank ends, run() then returns.
  });
  asio::co_spawn(io, exercise(runtime, mesh, size), [&](const std::exception_ptr& failure) {
    signals.cancel();
    try {
      if (failure && status == 0) std::rethrow_exception(failure);
    } catch (const std::exception& cause) {
      fmt::print(stderr, "mesh: rank {}: {}\n{}\n", mesh.rank(), cause.what(), mesh.missing());
      status = 1;
    }
  });
  io.run();
  return status;
} catch (const std::exception& failure) {
  fmt::print(stderr, "mesh: {}\n", failure.what());
  return 1;
}

// What follows stands in for a launcher.

constexpr unsigned most_ranks = 256;

/// Shared memory in which the processes tell each other the ports that they got.
struct notice_board {
  pthread_barrier_t all_written;
  std::array<std::array<char, 128>, most_ranks> addresses;
};

/// Ends all the children once one fails or a signal comes.
int wait_for(std::set<pid_t> children, const sigset_t& signals) {
  int status = 0;
  while (!children.empty()) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal > 0 && signal != SIGCHLD) status = 128 + signal;
    int ending = 0;
    while (children.erase(waitpid(-1, &ending, WNOHANG)) != 0) {
      if (ending != 0 && status == 0) status = 1;
    }
    if (status == 0) continue;
    // Stopping all first keeps any from reporting the end of another.
    for (const int step : {SIGSTOP, SIGKILL}) {
      for (const pid_t child : children) kill(child, step);
    }
    while (wait(nullptr) > 0) continue;
    break;
  }
  return status;
}

int run_processes(unsigned ranks, const std::string& host, std::size_t size) {
  void* const memory = mmap(nullptr, sizeof(notice_board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  auto& board = *new (memory) notice_board{};
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board.all_written, &shared, ranks);

  // With more ranks than cores, one that spins only delays the one that it waits for.
  if (ranks > std::thread::hardware_concurrency()) setenv("COFAB_SPIN", "0", 0);

  // Sessions on an RDMA device need a secret.
  std::random_device chance;
  const cofab::options settings{.secret = fmt::format("{:x}-{:x}-{:x}-{:x}", chance(), chance(), chance(), chance())};

  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGCHLD}) sigaddset(&signals, signal);
  sigprocmask(SIG_BLOCK, &signals, nullptr);

  std::set<pid_t> children;
  for (unsigned rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
    children.insert(child);
    if (child != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigdelset(&signals, SIGINT);  // Ctrl-C is left to the parent.
    sigprocmask(SIG_UNBLOCK, &signals, nullptr);
    const auto join = [&](const cofab::runtime& runtime) {
      const bool bare_v6 = std::ranges::count(host, ':') > 1 && !host.starts_with('[');
      const cofab::listener listener = runtime.listen(bare_v6 ? "[" + host + "]:0" : host + ":0");
      listener.address().copy(board.addresses[rank].data(), board.addresses[rank].size() - 1);
      pthread_barrier_wait(&board.all_written);
      std::vector<std::string> addresses(ranks);
      for (unsigned each = 0; each < ranks; ++each) addresses[each] = board.addresses[each].data();
      return cofab::mesh(runtime, rank, addresses, listener);
    };
    return run_rank(size, join, settings);
  }
  return wait_for(children, signals);
}

}  // namespace

int main(int argc, char** argv) try {
  // Debian's libfabric loads a library that takes these over.
  for (const int signal : {SIGINT, SIGTERM}) (void)std::signal(signal, SIG_DFL);

  unsigned ranks = 3;
  unsigned rank = 0;
  std::size_t size = std::size_t{256} << 10U;
  std::string host;
  std::string hosts;
  CLI::App app{"Every rank echoes with every other, writes into it, and checks every byte."};
  auto* const count = app.add_option("--ranks", ranks, "Processes to start (3)")->check(CLI::Range(2U, most_ranks));
  auto* const local = app.add_option("--host", host, "The address of this host to use (127.0.0.1)");
  auto* const list = app.add_option("--hosts", hosts, "Every rank's HOST:PORT, with commas between");
  list->excludes(count, local)->needs(app.add_option("--rank", rank, "Which of --hosts this is")->needs(list));
  app.add_option("--size", size, "Bytes to write into each peer (256K)")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::Range(std::size_t{1}, std::size_t{1} << 30U));
  CLI11_PARSE(app, argc, argv);

  if (*list)
    return run_rank(size, [&](auto& runtime) { return cofab::mesh(runtime, rank, cofab::parse_hosts(hosts)); });
  if (cofab::mesh::launched() && !*count) {
    return run_rank(size, [&](auto& runtime) { return cofab::mesh::from_launcher(runtime, host); });
  }
  return run_processes(ranks, host.empty() ? "127.0.0.1" : host, size);
} catch (const std::exception& failure) {
  fmt::print(stderr, "mesh: {}\n", failure.what());
  return 1;
}
