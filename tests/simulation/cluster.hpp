// The nodes of a run, each a real runtime on its own io_context, and the faults that befall them.
#pragma once

#include <cofab/runtime.hpp>

#include "simulation/machine.hpp"

namespace simulation {

/// What a run does with the nodes.
class workload {
 public:
  virtual ~workload() = default;

  virtual void on_start(std::size_t node) = 0;
  /// Lets go of all that the node holds.
  virtual void on_stop(std::size_t node) = 0;
  /// The node's program is ending: none of its memory may be touched from now on.
  virtual void on_ending(std::size_t /*node*/) {}
  /// After `recovered`, just before the node's program ends with no fault at all.
  virtual void say_last_words(std::size_t /*node*/) {}
  /// Before any fault, in a run whose sessions must all survive.
  virtual void prepare() {}
  /// Does one thing at random.
  virtual void act(std::size_t node) = 0;
  /// The faults have stopped. Called until it returns true, which it must do soon.
  virtual bool recovered() = 0;
  /// Everything has ended.
  virtual void audit() = 0;
};

class cluster {
 public:
  explicit cluster(world& of) : world_(of) {}

  void run(workload& work);

  // The steps of a run, for a script to take by itself.
  void start(std::size_t index);
  void end_program(std::size_t index);
  /// Destroys the node, with whatever is pending on it.
  void stop(std::size_t index, bool io_context_first = true);
  /// Returns whether anything was left to happen.
  bool advance(time_point until);

  [[nodiscard]] bool awake(std::size_t node) const {
    return nodes_[node].runtime && !nodes_[node].loop->winding_down() && nodes_[node].host->frozen_until <= world_.now;
  }
  [[nodiscard]] const cofab::runtime& runtime(std::size_t node) const { return *nodes_[node].runtime; }
  [[nodiscard]] bool crashing() const { return crashing_; }

  /// Checks that an operation completes exactly once, not inside its call, and soon after terminal cancellation.
  /// A handler holds one.
  class ticket {
   public:
    ticket(cluster& in, const char* what, std::size_t node)
        : cluster_(in), what_(what), node_(node), number_(++in.operations_) {
      in.world_.note(what, number_);
      ++in.pending_;
    }
    ticket(const ticket&) = delete;
    ticket& operator=(const ticket&) = delete;
    ~ticket();
    void cancel(asio::cancellation_type type);
    void complete(std::error_code result);

    asio::cancellation_signal signal;

   private:
    cluster& cluster_;
    const char* what_;
    std::size_t node_;
    time_point given_up_ = time_point::max();
    std::uint64_t number_;
    bool completed_ = false;
  };

  [[nodiscard]] std::size_t pending() const { return pending_; }
  [[nodiscard]] std::uint64_t operations() const { return operations_; }

 private:
  struct node {
    std::shared_ptr<machine> host;
    std::unique_ptr<asio::io_context> io;
    std::shared_ptr<cofab::detail::loop> loop;
    std::optional<cofab::runtime> runtime;
  };

  void crash(std::size_t index);
  void inject_fault();
  void fail_path(std::size_t path, std::size_t from, time_point until);
  void serve(node& which);

  world& world_;
  workload* work_ = nullptr;
  std::array<node, node_count> nodes_;
  std::string secret_;
  time_point last_freeze_;
  time_point path_failing_until_;
  std::size_t pending_ = 0;
  std::uint64_t operations_ = 0;
  bool crashing_ = false;
  bool serving_ = false;
};

std::unique_ptr<workload> broadcast_workload(world& w, cluster& nodes);
std::unique_ptr<workload> core_workload(world& w, cluster& nodes);
std::unique_ptr<workload> overload_workload(world& w, cluster& nodes);
std::unique_ptr<workload> services_workload(world& w, cluster& nodes);

}  // namespace simulation
