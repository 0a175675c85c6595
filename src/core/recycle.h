#pragma once

// Objects that many ops each need for a while. They are freed in bursts, which is malloc's slow
// case, so each thread keeps some of their memory.

#include <pthread.h>

#include <memory>
#include <optional>
#include <utility>

namespace halfwatch::detail {

template <class T>
class Recycling {
 public:
  using value_type = T;

  Recycling() = default;
  template <class Other>
  explicit Recycling(const Recycling<Other>& /*other*/) {}
  bool operator==(const Recycling&) const = default;

  T* allocate(size_t /*one*/) {
    Spares& own = spares;
    if (own.first == nullptr) return fresh();
    ++own.room;
    return reinterpret_cast<T*>(std::exchange(own.first, own.first->next));
  }

  void deallocate(T* memory, size_t /*one*/) {
    Spares& own = spares;
    if (own.room == 0) return ::operator delete(memory);
    --own.room;
    own.first = new (memory) Spare{own.first};
  }

 private:
  struct Spare {
    Spare* next;
  };
  struct Spares {
    Spare* first = nullptr;
    int room = 0;  // none until the thread allocates, or once its destructors have run
    bool begun = false;
  };

  /// The first use of a thread_local with a destructor waits for the loader's lock. A plugin's
  /// initializer holds that, and its ops may be waiting for the session that this thread has
  /// locked.
  static T* fresh() {
    static const std::optional<pthread_key_t> kKey = [] {
      pthread_key_t key{};
      return pthread_key_create(&key, release) == 0 ? std::optional(key) : std::nullopt;
    }();
    if (!std::exchange(spares.begun, true) && kKey && pthread_setspecific(*kKey, &spares) == 0)
      spares.room = 256;
    return static_cast<T*>(::operator new(sizeof(T)));
  }

  static void release(void* /*own*/) {
    while (spares.first != nullptr)
      ::operator delete(std::exchange(spares.first, spares.first->next));
    spares.room = 0;
  }

  static constinit inline thread_local Spares spares{nullptr, 0, false};
};

template <class T, class... Arguments>
std::shared_ptr<T> make_recycled(Arguments&&... arguments) {
  return std::allocate_shared<T>(Recycling<T>(), std::forward<Arguments>(arguments)...);
}

}  // namespace halfwatch::detail
