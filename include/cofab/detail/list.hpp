// An intrusive list: queueing allocates nothing, and a node leaves its list when it is destroyed.
#pragma once

#include <utility>

namespace cofab::detail {

class list_node {
 public:
  list_node() = default;
  list_node(const list_node&) = delete;
  list_node& operator=(const list_node&) = delete;
  ~list_node() { unlink(); }

  [[nodiscard]] bool linked() const noexcept { return next_ != nullptr; }

  void unlink() noexcept {
    if (!next_) return;
    leave();
    next_ = nullptr;
  }

 private:
  template <class>
  friend class list;

  void leave() noexcept {
    list_node* const before = previous_;
    list_node* const after = next_;
    before->next_ = after;
    after->previous_ = before;
  }

  list_node* previous_ = nullptr;
  list_node* next_ = nullptr;
};

/// Holds objects derived from list_node, without owning them.
template <class T>
class list {
 public:
  /// Stays valid while other nodes come and go, but not when its own does.
  struct iterator {
    list_node* node;
    T& operator*() const noexcept { return static_cast<T&>(*node); }
    void operator++() noexcept { node = node->next_; }
    bool operator==(const iterator&) const = default;
  };

  list() noexcept { head_.previous_ = head_.next_ = &head_; }
  list(const list&) = delete;
  list& operator=(const list&) = delete;
  ~list() {
    while (!empty()) head_.next_->unlink();
  }

  [[nodiscard]] bool empty() const noexcept { return head_.next_ == &head_; }
  [[nodiscard]] T& front() const noexcept { return static_cast<T&>(*head_.next_); }
  [[nodiscard]] T& back() const noexcept { return static_cast<T&>(*head_.previous_); }
  [[nodiscard]] iterator begin() noexcept { return {head_.next_}; }
  [[nodiscard]] iterator end() noexcept { return {&head_}; }

  /// Takes the item out of any list that it is in.
  void push_back(T& item) noexcept {
    list_node& node = item;
    if (node.next_) node.leave();
    list_node* const last = std::exchange(head_.previous_, &node);
    node.previous_ = last;
    node.next_ = &head_;
    last->next_ = &node;
  }

  /// The item is in no list.
  void insert(iterator before, T& item) noexcept {
    list_node& node = item;
    node.next_ = before.node;
    node.previous_ = std::exchange(before.node->previous_, &node);
    node.previous_->next_ = &node;
  }

  void push_front(T& item) noexcept {
    static_cast<list_node&>(item).unlink();
    insert(begin(), item);
  }

  T& pop_front() noexcept {
    list_node& node = *head_.next_;
    node.leave();
    node.next_ = nullptr;
    return static_cast<T&>(node);
  }

  /// Moves all of `other` to the back of this list.
  void splice(list& other) noexcept {
    if (other.empty()) return;
    other.head_.next_->previous_ = head_.previous_;
    head_.previous_->next_ = other.head_.next_;
    other.head_.previous_->next_ = &head_;
    head_.previous_ = other.head_.previous_;
    other.head_.previous_ = other.head_.next_ = &other.head_;
  }

 private:
  list_node head_;
};

}  // namespace cofab::detail
