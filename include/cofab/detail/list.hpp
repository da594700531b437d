// An intrusive list: queueing allocates nothing, and a node leaves its list when it is destroyed.
#pragma once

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
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = nullptr;
  }

 private:
  template <class>
  friend class list;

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
  [[nodiscard]] iterator begin() noexcept { return {head_.next_}; }
  [[nodiscard]] iterator end() noexcept { return {&head_}; }

  /// Takes the item out of any list that it is in.
  void push_back(T& item) noexcept {
    list_node& node = item;
    node.unlink();
    node.previous_ = head_.previous_;
    node.next_ = &head_;
    head_.previous_->next_ = &node;
    head_.previous_ = &node;
  }

  T& pop_front() noexcept {
    T& item = front();
    head_.next_->unlink();
    return item;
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
