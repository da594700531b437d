// A client of PMI version 1, as MPICH's mpiexec serves it: each request and each answer is one line of key=value.
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <mutex>

#include <cofab/detail/timer.hpp>

#include "mesh/launcher.hpp"
#include "support/log.hpp"
#include "support/process_origin.hpp"
#include "support/unique_fd.hpp"

namespace cofab::detail::launcher {
namespace {

std::string pmi_field(std::string_view line, std::string_view key) {
  const std::size_t at = line.find(fmt::format(" {}=", key));
  if (at == std::string_view::npos) return {};
  const std::string_view rest = line.substr(at + key.size() + 2);
  return std::string(rest.substr(0, rest.find(' ')));
}

/// Lasts until the process exits: MPI may use the socket too, which mpiexec closes once either has finalised.
class pmi_client {
 public:
  explicit pmi_client(int socket) : socket_(::fcntl(socket, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {}
  pmi_client(const pmi_client&) = delete;
  pmi_client& operator=(const pmi_client&) = delete;
  // mpiexec ends the whole job if a client leaves without this, which is right for one that could not join.
  ~pmi_client() {
    if (made_in_.inherited() || !in_step_) return;
    try {
      patience_ = std::chrono::seconds(1);
      ask("finalize", "finalize_ack");
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): MPI has finalised already
    }
  }

  std::vector<std::string> exchange(const job& ranks, const std::string& word, std::chrono::milliseconds patience) {
    if (made_in_.inherited())
      raise(errc::process_changed, "the launcher knows only the process that this one was forked from");
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(in_step_, false))
      raise(errc::provider_unavailable, "mpiexec cannot be asked again after a mesh has failed to start");
    patience_ = patience;
    ask("init pmi_version=1 pmi_subversion=1", "response_to_init");
    const std::string key = fmt::format("kvsname={} key=cofab.mesh.{}",
                                        pmi_field(ask("get_my_kvsname", "my_kvsname"), "kvsname"), exchanges_++);
    ask(fmt::format("put {}.{} value={}", key, ranks.rank, word), "put_result");
    ask("barrier_in", "barrier_out");
    std::vector<std::string> words(ranks.size);
    for (unsigned rank = 0; rank < ranks.size; ++rank)
      words[rank] = pmi_field(ask(fmt::format("get {}.{}", key, rank), "get_result"), "value");
    in_step_ = true;
    return words;
  }

 private:
  std::string ask(std::string_view request, std::string_view answer) const {
    const std::string sent = fmt::format("cmd={}\n", request);
    const bool asked = ::send(socket_.get(), sent.data(), sent.size(), MSG_NOSIGNAL) == std::ssize(sent);
    std::string line = asked ? read_line() : "";
    const std::string status = pmi_field(line, "rc");
    if (line.starts_with(fmt::format("cmd={}", answer)) && (status.empty() || status == "0")) return line;
    raise(errc::provider_unavailable, "mpiexec answered {} with {:?}: call mesh::from_launcher before MPI_Finalize",
          request.substr(0, request.find(' ')), line);
  }

  // Nothing follows an answer, so this takes none of MPI's.
  [[nodiscard]] std::string read_line() const {
    const time_point deadline = std::chrono::steady_clock::now() + patience_;
    std::array<char, 1024> part{};
    std::string line;
    while (!line.ends_with('\n') && line.size() < part.size()) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
      if (left.count() <= 0) refuse_missing_ranks(patience_);
      pollfd readable{socket_.get(), POLLIN, 0};
      if (::poll(&readable, 1, static_cast<int>(std::min<long>(left.count(), INT32_MAX))) <= 0) continue;
      const ssize_t count = ::recv(socket_.get(), part.data(), part.size(), 0);
      if (count <= 0) return line;
      line.append(part.data(), static_cast<std::size_t>(count));
    }
    line.pop_back();
    return line;
  }

  unique_fd socket_;  // Our own, since MPI closes the one that it was given.
  process_origin made_in_;
  std::mutex mutex_;
  std::chrono::milliseconds patience_{};
  unsigned exchanges_ = 0;
  bool in_step_ = true;  // No answer is owed.
};

}  // namespace

std::vector<std::string> exchange_by_pmi(const job& ranks, const std::string& word,
                                         std::chrono::milliseconds patience) {
  static pmi_client only(ranks.pmi_socket);
  return only.exchange(ranks, word, patience);
}

}  // namespace cofab::detail::launcher
