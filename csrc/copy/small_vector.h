#pragma once

#include <algorithm>

namespace restride {

// NumPy's 64 axes, and one for the bytes of an element.
constexpr int kMaxRank = 65;

// At most one item for each axis. It never allocates, and touches only the items in use.
template <class T>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector& operator=(const SmallVector& other) {
    size_ = other.size_;
    for (int i = 0; i < size_; ++i) items_[i] = other.items_[i];
    return *this;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](int i) { return items_[i]; }
  const T& operator[](int i) const { return items_[i]; }
  T& back() { return items_[size_ - 1]; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  bool contains(const T& item) const { return std::find(begin(), end(), item) != end(); }

  void push_back(const T& item) { items_[size_++] = item; }
  void truncate(int size) { size_ = size; }
  void erase(int i) {
    for (--size_; i < size_; ++i) items_[i] = items_[i + 1];
  }
  void pop_front() { erase(0); }

  // Stable, and quick on the few, often sorted, items that there are.
  template <class Key>
  void sort_by(Key key) {
    for (int i = 1; i < size_; ++i) {
      for (int j = i; j > 0 && key(items_[j]) < key(items_[j - 1]); --j) {
        std::swap(items_[j], items_[j - 1]);
      }
    }
  }

 private:
  int size_ = 0;
  T items_[kMaxRank];
};

}  // namespace restride
