#include <pmix.h>

#include <cstdlib>
#include <future>
#include <memory>
#include <mutex>

#include "mesh/launcher.hpp"
#include "support/log.hpp"
#include "support/process_origin.hpp"
#include "support/shared_library.hpp"

namespace cofab::detail::launcher {
namespace {

/// Loaded here, so that only a program under a launcher needs it.
struct pmix_library {
  shared_library file{"libpmix.so.2", COFAB_PMIX_DIRECTORY};
  decltype(&PMIx_Init) init = file.find<decltype(PMIx_Init)>("PMIx_Init");
  decltype(&PMIx_Finalize) finalize = file.find<decltype(PMIx_Finalize)>("PMIx_Finalize");
  decltype(&PMIx_Put) put = file.find<decltype(PMIx_Put)>("PMIx_Put");
  decltype(&PMIx_Commit) commit = file.find<decltype(PMIx_Commit)>("PMIx_Commit");
  decltype(&PMIx_Fence_nb) fence = file.find<decltype(PMIx_Fence_nb)>("PMIx_Fence_nb");
  decltype(&PMIx_Get) get = file.find<decltype(PMIx_Get)>("PMIx_Get");
  decltype(&PMIx_Error_string) explain = file.find<decltype(PMIx_Error_string)>("PMIx_Error_string");
};

const pmix_library& pmix() {
  static const pmix_library only;
  return only;
}

void check(pmix_status_t status, const char* step) {
  if (status == PMIX_SUCCESS) return;
  raise(errc::provider_unavailable,
        "PMIx could not {} ({}): check that every rank started, under mpirun or srun --mpi=pmix", step,
        pmix().explain(status));
}

// PMIx's macro for this calls functions that differ between its versions.
struct release_value {
  void operator()(pmix_value_t* value) const noexcept {
    if (value->type == PMIX_STRING) std::free(value->data.string);
    std::free(value);
  }
};

/// Lasts until the process exits: a launcher does not take a process back once it has finalised.
class connection {
 public:
  connection() { check(pmix().init(&self_, nullptr, 0), "reach the launcher"); }
  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;
  ~connection() {
    if (!made_in_.inherited()) pmix().finalize(nullptr, 0);  // It waits for a thread that a child does not have.
  }

  [[nodiscard]] job describe() const {
    if (made_in_.inherited())
      raise(errc::process_changed, "the launcher knows only the process that this one was forked from");
    const unsigned size = count(PMIX_JOB_SIZE);
    return {channel::pmix, self_.rank, size, count(PMIX_LOCAL_SIZE) == size};
  }

  std::vector<std::string> exchange(std::string word, std::chrono::milliseconds patience) {
    const std::scoped_lock lock(mutex_);
    const std::string key = fmt::format("cofab.mesh.{}", exchanges_++);
    pmix_value_t own{};
    own.type = PMIX_STRING;
    own.data.string = word.data();
    check(pmix().put(PMIX_GLOBAL, key.c_str(), &own), "publish this rank's address");
    check(pmix().commit(), "publish this rank's address");

    wait_for_everyone(patience);

    std::vector<std::string> words(count(PMIX_JOB_SIZE));
    for (pmix_rank_t rank = 0; rank < words.size(); ++rank) {
      words[rank] = get(rank, key.c_str(), PMIX_STRING, "read another rank's address")->data.string;
    }
    return words;
  }

 private:
  /// PMIx uses it until it calls back, which it may never do.
  struct fence {
    pmix_proc_t everyone{};
    pmix_info_t collect{};
    std::promise<pmix_status_t> ended;
  };

  // Not every launcher honours PMIX_TIMEOUT, so the waiting is done here.
  void wait_for_everyone(std::chrono::milliseconds patience) {
    auto pending = std::make_unique<fence>();
    pending->everyone = process(PMIX_RANK_WILDCARD);
    // By hand, since PMIx has had a function for this only from 4.1.3.
    std::string_view(PMIX_COLLECT_DATA).copy(pending->collect.key, PMIX_MAX_KEYLEN);
    pending->collect.value.type = PMIX_BOOL;
    pending->collect.value.data.flag = true;
    std::future<pmix_status_t> ended = pending->ended.get_future();
    const auto on_end = [](pmix_status_t result, void* context) {
      std::unique_ptr<fence>(static_cast<fence*>(context))->ended.set_value(result);
    };
    const pmix_status_t begun = pmix().fence(&pending->everyone, 1, &pending->collect, 1, on_end, pending.get());
    if (begun == PMIX_OPERATION_SUCCEEDED) return;
    check(begun, "wait for the other ranks");
    std::ignore = pending.release();
    if (ended.wait_for(patience) != std::future_status::ready) refuse_missing_ranks(patience);
    check(ended.get(), "wait for the other ranks");
  }

  [[nodiscard]] pmix_proc_t process(pmix_rank_t rank) const noexcept {
    pmix_proc_t other = self_;
    other.rank = rank;
    return other;
  }

  std::unique_ptr<pmix_value_t, release_value> get(pmix_rank_t rank, const char* key, pmix_data_type_t type,
                                                   const char* step) const {
    const pmix_proc_t of = process(rank);
    pmix_value_t* found = nullptr;
    check(pmix().get(&of, key, nullptr, 0, &found), step);
    std::unique_ptr<pmix_value_t, release_value> owned(found);
    check(owned->type == type ? PMIX_SUCCESS : PMIX_ERR_TYPE_MISMATCH, step);
    return owned;
  }

  [[nodiscard]] unsigned count(const char* key) const {
    return get(PMIX_RANK_WILDCARD, key, PMIX_UINT32, "read the job's size")->data.uint32;
  }

  process_origin made_in_;
  pmix_proc_t self_{};
  std::mutex mutex_;
  unsigned exchanges_ = 0;
};

connection& the_connection() {
  static connection only;
  return only;
}

}  // namespace

job pmix_job() { return the_connection().describe(); }
std::vector<std::string> exchange_by_pmix(const std::string& word, std::chrono::milliseconds patience) {
  return the_connection().exchange(word, patience);
}

}  // namespace cofab::detail::launcher
