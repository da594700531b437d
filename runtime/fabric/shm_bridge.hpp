#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace cofab::detail::fabric {

/// Memory that the two ends of one shm session share, to make up for two things that the provider does.
///
/// It takes spin locks in the peer's memory, so a peer that stops or dies holding one would hang our thread. Each
/// endpoint has a gate here, which is passed before the provider is called on that endpoint's queue and is only ever
/// tried, so the provider's locks are always free.
///
/// And it moves large messages by having the peer reach into our process, which nothing can call off. So large packets
/// are staged in slots here, and the provider carries only the slot's number.
class shm_bridge {
 public:
  static constexpr unsigned slot_count = 8;
  static constexpr std::size_t slot_size = std::size_t{64} << 10U;

  /// Lets the provider be called for as long as it lives, if it is true.
  class passage {
   public:
    explicit operator bool() const noexcept { return bridge_ != nullptr; }

   private:
    friend class shm_bridge;
    struct leaver {
      void (shm_bridge::*leave)() noexcept;
      void operator()(shm_bridge* bridge) const noexcept { (bridge->*leave)(); }
    };

    passage(shm_bridge* through, void (shm_bridge::*leave)() noexcept) noexcept : bridge_(through, leaver{leave}) {}

    std::unique_ptr<shm_bridge, leaver> bridge_;
  };

  /// The acceptor creates it, and the dialler opens it and removes its name. Throws cofab::error.
  shm_bridge(std::string name, bool create);
  shm_bridge(const shm_bridge&) = delete;
  shm_bridge& operator=(const shm_bridge&) = delete;
  ~shm_bridge();

  /// Call before closing the endpoint: a peer in this process uses our mapping of it, and has stopped on return.
  void leave() noexcept;

  /// Whether the peer has been at our endpoint since we last were.
  [[nodiscard]] bool knocked() const noexcept;
  [[nodiscard]] passage enter_ours() noexcept;
  [[nodiscard]] passage enter_theirs() noexcept;
  /// Valid for as long as a gate is held.
  [[nodiscard]] bool peer_left() const noexcept;

  /// How many receives each side has posted again after using them.
  void publish_reposted(std::uint32_t count) noexcept;
  [[nodiscard]] std::uint32_t peer_reposted() const noexcept;

  [[nodiscard]] bool has_free_slot() noexcept;
  /// Only after that has said yes. Throws cofab::error.
  unsigned take_slot();
  [[nodiscard]] std::span<std::byte> our_slot(unsigned index) const noexcept { return slot(side_, index); }
  [[nodiscard]] std::span<const std::byte> their_slot(unsigned index) const noexcept { return slot(1 - side_, index); }
  void give_back_their_slot(unsigned index) noexcept;

 private:
  struct layout;
  struct unmapper {
    void operator()(layout* shared) const noexcept;
  };

  void leave_ours() noexcept;
  void leave_theirs() noexcept;
  void knock() noexcept;
  [[nodiscard]] std::span<std::byte> slot(unsigned side, unsigned index) const noexcept;

  std::string name_;
  unsigned side_;
  std::unique_ptr<layout, unmapper> shared_;
  std::uint32_t knocks_ = 0;
  std::uint32_t answered_ = 0;  // Of the peer's knocks.
  std::uint64_t process_;
  std::uint32_t taken_ = 0;  // A slot's bit flips here when it is taken, and in the peer's word when it is given back.
  std::uint32_t peer_gave_back_ = 0;
  std::uint32_t given_back_ = 0;
  std::uint32_t backed_ = 0;
};

}  // namespace cofab::detail::fabric
