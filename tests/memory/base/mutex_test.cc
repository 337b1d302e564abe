// ThreadSanitizer must accept each correct use of Abseil's locks, and must
// still report a wrong one.

#include "ferry/memory/base/mutex.h"

#include <atomic>
#include <cstdlib>
#include <functional>
#include <thread>
#include <vector>

#include "absl/base/config.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

constexpr absl::Duration kLong = absl::Hours(1);

TEST(MutexTest, EveryKindOfWaitOrdersAccesses) {
  constexpr int kThreads = 8;
  constexpr int kTurns = 50 * kThreads;
  absl::Mutex mutex;
  absl::CondVar changed;
  int turn = 0;
  // The threads take turns, and each has its own way to wait for its turn.
  const auto play = [&](int way) {
    const auto mine = [&] { return turn % kThreads == way; };
    const absl::Condition is_mine(&mine);
    for (int i = way; i < kTurns; i += kThreads) {
      const MutexLock lock(&mutex, way == 0 ? is_mine : absl::Condition::kTrue);
      while (!mine()) {
        if (way == 1) mutex.Await(is_mine);
        if (way == 2) mutex.AwaitWithTimeout(is_mine, kLong);
        if (way == 3) mutex.AwaitWithTimeout(is_mine, absl::Microseconds(20));
        if (way == 4) mutex.AwaitWithDeadline(is_mine, absl::Now() + kLong);
        if (way == 5) changed.Wait(&mutex);
        if (way == 6) changed.WaitWithTimeout(&mutex, absl::Microseconds(20));
        if (way == 7) changed.WaitWithDeadline(&mutex, absl::Now() + kLong);
      }
      EXPECT_EQ(turn++, i);
      changed.SignalAll();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int way = 0; way < kThreads; ++way) threads.emplace_back(play, way);
}

TEST(MutexTest, OtherKindsOfLockOrderAccesses) {
  absl::Mutex mutex;
  int count = 0;
  const auto both_done = [&] { return count == 200; };
  const std::jthread trying([&] {
    for (int i = 0; i < 100;) {
      if (!mutex.try_lock()) continue;
      ++count;
      ++i;
      mutex.unlock();
    }
  });
  const std::jthread releasing([&] {
    for (int i = 0; i < 100; ++i) {
      absl::ReleasableMutexLock lock(mutex);
      ++count;
      lock.Release();
    }
  });
  const absl::ReaderMutexLock lock(mutex);
  EXPECT_TRUE(mutex.AwaitWithTimeout(absl::Condition(&both_done), kLong));
}

TEST(MutexTest, ANotificationOrdersAccesses) {
  for (int way = 0; way < 4; ++way) {
    absl::Notification done;
    int value = 0;
    const std::jthread writer([&] {
      value = 1;
      done.Notify();
    });
    if (way == 0) done.WaitForNotification();
    if (way == 1) done.WaitForNotificationWithTimeout(kLong);
    if (way == 2) done.WaitForNotificationWithDeadline(absl::Now() + kLong);
    while (way == 3 && !done.HasBeenNotified()) std::this_thread::yield();
    EXPECT_EQ(value, 1);
  }
}

#ifdef ABSL_HAVE_THREAD_SANITIZER

// Runs `first` and then `second` on two threads, with nothing that TSan counts
// as an ordering between them. TSan's exit status is 66 if it reported a fault.
void ExpectReport(const std::function<void()>& first,
                  const std::function<void()>& second, const char* report) {
  const auto run = [&] {
    std::atomic<bool> done = false;
    std::thread other([&] {
      first();
      done.store(true, std::memory_order_relaxed);
    });
    while (!done.load(std::memory_order_relaxed)) std::this_thread::yield();
    second();
    other.join();
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(66), report);
}

TEST(MutexDeathTest, WrongLockingIsReported) {
  absl::Mutex a;
  absl::Mutex b;
  bool flag = false;
  const auto set_under_a = [&] {
    const MutexLock lock(&a);
    flag = true;
  };
  ExpectReport(set_under_a, [&] { flag = true; }, "data race");
  ExpectReport(
      set_under_a,
      [&] {
        const MutexLock lock(&b);
        flag = true;
      },
      "data race");
  const auto is_set = [&] { return flag; };
  ExpectReport([&] { flag = true; },
               [&] { const MutexLock lock(&a, absl::Condition(&is_set)); },
               "data race");
  const auto lock_both = [](absl::Mutex* outer, absl::Mutex* inner) {
    const MutexLock outer_lock(outer);
    const MutexLock inner_lock(inner);
  };
  ExpectReport([&] { lock_both(&a, &b); }, [&] { lock_both(&b, &a); },
               "lock-order-inversion");
}

#endif  // ABSL_HAVE_THREAD_SANITIZER

}  // namespace
}  // namespace ferry::internal
