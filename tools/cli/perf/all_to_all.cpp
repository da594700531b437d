// `cofab perf all-to-all`. In step s every rank writes to the rank s after it, so each has one writer at a time and
// needs two buffers however many ranks there are.
#include <algorithm>
#include <memory>
#include <optional>
#include <stdexcept>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "cli/perf/pattern.hpp"
#include "cli/perf/plan.hpp"
#include "cli/run_loop.hpp"
#include "measure/process.hpp"

namespace cofab::cli {
namespace perf {
namespace {

using json = nlohmann::ordered_json;
using seconds = std::chrono::duration<double>;

constexpr unsigned ready_lane = 0;
constexpr unsigned landed_lane = 1;
constexpr unsigned result_lane = 2;

struct job_arguments {
  options settings;
  std::optional<std::string> hosts;
  std::optional<std::string> host_file;
  std::optional<unsigned> rank;
  std::string host;
  std::string size = "1M";
  unsigned count = 16;
  unsigned timeout = 60;
  bool verify = false;
};

struct workload {
  std::size_t size;
  unsigned count;
  bool verify;

  [[nodiscard]] double bytes_a_link() const noexcept { return static_cast<double>(size) * count; }
  [[nodiscard]] std::string text() const {
    return fmt::format("--size {} --count {}{}", size_text(size), count, verify ? " --verify" : "");
  }
};

/// What one rank saw.
struct row {
  std::vector<double> writing;      // Seconds, by target.
  std::vector<unsigned> corrupted;  // The writers whose bytes arrived wrong.
  double elapsed = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(row, writing, corrupted, elapsed)

std::uint64_t seed_of(std::uint64_t writer, std::uint64_t target, std::uint64_t write) noexcept {
  return (((write * mesh::max_size) + writer) * mesh::max_size) + target;
}

class rank_run {
 public:
  rank_run(const runtime& on, mesh group, const workload& work)
      : runtime_(on),
        mesh_(std::move(group)),
        work_(work),
        source_(on.allocate(work.size)),
        inbox_(on.allocate(work.size, access::remote_write)) {}

  /// Rank 0 gets every rank's row, and the others their own.
  asio::awaitable<std::vector<row>> run(std::chrono::seconds patience) {
    co_await join(patience);
    std::vector<row> rows(1);
    rows[0].writing.resize(mesh_.size());
    const auto began = runtime_.now();
    for (unsigned step = 1; step < mesh_.size(); ++step) co_await take_step(step, rows[0]);
    rows[0].elapsed = seconds(runtime_.now() - began).count();

    if (mesh_.rank() != 0) {
      const std::string own = nlohmann::json(rows[0]).dump();
      co_await peers_[0].lane(result_lane).async_send(own);
    }
    for (unsigned other = 1; mesh_.rank() == 0 && other < mesh_.size(); ++other) {
      const message theirs = co_await peers_[other].lane(result_lane).async_receive();
      rows.push_back(nlohmann::json::parse(theirs.text()).get<row>());
    }
    co_await mesh_.async_barrier();
    co_await mesh_.async_close();
    co_return rows;
  }

  [[nodiscard]] const std::string& provider() const noexcept { return provider_; }

 private:
  asio::awaitable<void> join(std::chrono::seconds patience) {
    const std::string ours = work_.text();
    const auto plans = co_await mesh_.async_all_gather(ours, within(patience));
    for (unsigned other = 0; other < mesh_.size(); ++other) {
      const std::string_view theirs(reinterpret_cast<const char*>(plans[other].data()), plans[other].size());
      if (theirs == ours) continue;
      co_await mesh_.async_close();  // So that the others too get to see it.
      throw std::invalid_argument(fmt::format("rank {} was given {:?} and rank {} {:?}: give every rank the same",
                                              mesh_.rank(), ours, other, theirs));
    }
    // Taken before the next collective, which fails if one of them is lost.
    for (unsigned other = 0; other < mesh_.size(); ++other) peers_.push_back(mesh_.peer(other));
    const auto descriptors = co_await mesh_.async_all_gather(inbox_.remote().encode());
    for (const auto& encoded : descriptors) inboxes_.push_back(remote_region::decode(encoded));
    provider_ = peers_[mesh_.rank() == 0 ? 1 : 0].provider();
  }

  asio::awaitable<void> take_step(unsigned step, row& seen) {
    const unsigned self = mesh_.rank();
    const unsigned target = (self + step) % mesh_.size();
    const unsigned writer = (self + mesh_.size() - step) % mesh_.size();
    // To be checked, a write must stay until its target has looked.
    const unsigned burst = work_.verify ? 1 : work_.count;
    bool intact = true;
    for (unsigned write = 0; write < work_.count; write += burst) {
      co_await peers_[writer].lane(ready_lane).async_send("ready");
      if (work_.verify || step == 1) fill_pattern(source_.bytes(), seed_of(self, target, write));
      co_await peers_[target].lane(ready_lane).async_receive();

      const auto began = runtime_.now();
      for (unsigned sent = 0; sent < burst; ++sent) co_await peers_[target].async_write(source_, inboxes_[target]);
      seen.writing[target] += seconds(runtime_.now() - began).count();

      co_await peers_[target].lane(landed_lane).async_send("landed");
      co_await peers_[writer].lane(landed_lane).async_receive();
      if (work_.verify && !has_pattern(inbox_.bytes(), seed_of(writer, self, write))) intact = false;
    }
    if (!intact) seen.corrupted.push_back(writer);
  }

  runtime runtime_;
  mesh mesh_;
  workload work_;
  region source_;
  region inbox_;
  std::vector<session> peers_;
  std::vector<remote_region> inboxes_;
  std::string provider_;
};

json summarise(const std::vector<row>& rows, const workload& work) {
  json matrix = json::array();
  json slowest;
  double longest = -1;
  double elapsed = 0;
  for (std::size_t from = 0; from < rows.size(); ++from) {
    json& rates = matrix.emplace_back(json::array());
    for (std::size_t to = 0; to < rows.size(); ++to) {
      const double spent = rows[from].writing.at(to);
      rates.push_back(from == to ? json() : json(work.bytes_a_link() / spent));
      if (from == to || spent <= longest) continue;
      longest = spent;
      slowest = {{"from", from}, {"to", to}, {"bytes_per_second", rates.back()}};
    }
    elapsed = std::max(elapsed, rows[from].elapsed);
  }
  const std::uint64_t bytes = std::uint64_t{work.size} * work.count * rows.size() * (rows.size() - 1);
  return {{"test", "all-to-all"},    {"ranks", rows.size()},
          {"size", work.size},       {"count", work.count},
          {"verified", work.verify}, {"bytes", bytes},
          {"seconds", elapsed},      {"bytes_per_second", static_cast<double>(bytes) / elapsed},
          {"slowest", slowest},      {"matrix", matrix}};
}

void print_table(const json& result) {
  const auto megabytes = [](const json& rate) {
    return rate.is_null() ? "-" : fmt::format("{:.1f}", rate.get<double>() / 1e6);
  };
  const json& matrix = result["matrix"];
  print_line(fmt::format("all-to-all among {} ranks on {}, {}: {} writes of {} a link{}", matrix.size(),
                         result["provider"].get<std::string>(), result["event_loop"].get<std::string>(),
                         result["count"].get<unsigned>(), size_text(result["size"]),
                         result["verified"].get<bool>() ? ", contents verified" : ""));
  std::string heading = "MB/s   to";
  for (std::size_t to = 0; to < matrix.size(); ++to) heading += fmt::format(" {:>8}", to);
  print_line(painted(heading, tone::heading));
  for (std::size_t from = 0; from < matrix.size(); ++from) {
    std::string line = fmt::format("from {:>4}", from);
    for (const json& rate : matrix[from]) line += fmt::format(" {:>8}", megabytes(rate));
    print_line(line);
  }
  print_line(fmt::format("total: {} MB in {:.3f} s, {} MB/s", megabytes(result["bytes"]),
                         result["seconds"].get<double>(), megabytes(result["bytes_per_second"])));
  const auto from = result["slowest"]["from"].get<std::size_t>();
  const auto to = result["slowest"]["to"].get<std::size_t>();
  print_line(fmt::format("slowest link: {} ({}) to {} ({}), {} MB/s", from,
                         result["addresses"][from].get<std::string>(), to, result["addresses"][to].get<std::string>(),
                         megabytes(result["slowest"]["bytes_per_second"])));
}

mesh join_mesh(const runtime& on, const job_arguments& given) {
  if (given.hosts || given.host_file) {
    if (!given.rank) throw std::invalid_argument("say with --rank which of the hosts this is, counting from 0");
    return {on, *given.rank, given.hosts ? parse_hosts(*given.hosts) : read_host_file(*given.host_file)};
  }
  if (mesh::launched() && !given.rank) return mesh::from_launcher(on, given.host);
  throw std::invalid_argument("run this under mpirun or srun, or give --rank with --hosts or --host-file");
}

asio::awaitable<void> run_into(rank_run& job, std::chrono::seconds patience, std::vector<row>& rows) {
  rows = co_await job.run(patience);
}

void run(const job_arguments& given, const console& out) {
  const std::vector<std::size_t> sizes = parse_sizes(given.size);
  if (sizes.size() != 1 || sizes[0] == 0) throw std::invalid_argument("all-to-all takes one --size, of 1 byte or more");
  const workload work{sizes[0], given.count, given.verify};

  measure::allow_many_files();
  asio::io_context io{1};
  const runtime on(io, given.settings);
  const mesh group = join_mesh(on, given);
  if (group.size() < 2) throw std::invalid_argument("all-to-all takes at least two ranks");

  rank_run job(on, group, work);
  std::vector<row> rows;
  try {
    run_loop(io, run_into(job, std::chrono::seconds(given.timeout), rows));
  } catch (const std::system_error& failure) {
    const std::string missing = group.missing();
    throw std::runtime_error(
        fmt::format("rank {}: {}{}{}", group.rank(), failure.what(), missing.empty() ? "" : "\n", missing));
  }

  for (std::size_t index = 0; index < rows.size(); ++index) {
    if (rows[index].corrupted.empty()) continue;
    throw std::runtime_error(fmt::format("rank {} received wrong bytes from rank {}", group.rank() + index,
                                         fmt::join(rows[index].corrupted, " and ")));
  }
  if (group.rank() != 0) return;
  json result = summarise(rows, work);
  result["provider"] = job.provider();
  result["event_loop"] = on.stats().event_loop;
  result["addresses"] = group.addresses();
  out.json ? print_line(result.dump(2)) : print_table(result);
}

}  // namespace
}  // namespace perf

void add_all_to_all(CLI::App& parent, const console& out) {
  CLI::App& command = *parent.add_subcommand("all-to-all", "Every rank of a job writes to every other");
  const auto given = std::make_shared<perf::job_arguments>();
  CLI::Option* const hosts =
      command.add_option("--hosts", given->hosts, "Every rank's address, with commas between")->type_name("LIST");
  CLI::Option* const file =
      command.add_option("--host-file", given->host_file, "The same, from a file")->type_name("FILE")->excludes(hosts);
  command.add_option("--rank", given->rank, "Which of those this is, from 0")
      ->transform(decimal_range(0U, unsigned{mesh::max_size - 1}));
  command.add_option("--host", given->host, "Under a launcher, the address of this host to use")
      ->type_name("ADDRESS")
      ->excludes(hosts, file);
  add_provider_option(command, given->settings);
  command.add_option("--size", given->size, "Bytes in each write")->type_name("SIZE")->capture_default_str();
  command.add_option("--count", given->count, "Writes on each link")
      ->transform(decimal_range(1U, 1'000'000U))
      ->capture_default_str();
  command.add_option("--timeout", given->timeout, "How long to wait for the other ranks to start")
      ->type_name("SECONDS")
      ->transform(decimal_range(1U, 86'400U))
      ->capture_default_str();
  command.add_flag("--verify", given->verify, "Check the contents of every write, which slows the test");
  command.footer("Under mpirun or srun it needs no addresses. Rank 0 prints; with --json, one JSON object.");
  command.callback([given, &out] { perf::run(*given, out); });
}

}  // namespace cofab::cli
