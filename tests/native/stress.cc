// Drives the pool, the tap queue and the workers from many threads. test_stress.py builds it with sanitizers.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "pool.h"
#include "tap_queue.h"
#include "workers.h"

#define EXPECT(condition)                                                  \
  if (!(condition)) {                                                      \
    std::fprintf(stderr, "line %d: expected %s\n", __LINE__, #condition); \
    std::abort();                                                          \
  }

namespace {

using namespace shunter;
using namespace std::chrono_literals;

constexpr int kLanes = 4;
constexpr int kTapsInALane = 3000;
constexpr size_t kLaneBytes = 64 << 10;
constexpr size_t kLargestTap = 96 << 10;

struct Value : TapQueue::Item {
  // Stands for a device that has not got this far yet.
  bool Reached() override { return polls-- <= 0; }

  int lane, number, polls;
  size_t size;
  Block block;
};

bool Holds(const Block& block, size_t size, int number) {
  std::vector<std::byte> expected(size, std::byte(number));
  return std::memcmp(block.get(), expected.data(), size) == 0;
}

void TapsArriveWholeAndInOrder() {
  std::atomic<int> blocks = 0;
  {
    Pool pool([&](size_t bytes) { return ++blocks, std::malloc(bytes); },
              [&](void* data) { --blocks, std::free(data); }, 256 << 10);
    TapQueue queue(kLaneBytes);
    std::atomic<int> arrived[kLanes] = {};
    std::atomic<bool> done = false;

    std::jthread consumer([&] {
      std::vector<std::unique_ptr<Value>> kept(16);  // As a callback keeps its arguments.
      for (size_t i = 0; auto item = queue.Pop(); ++i) {
        std::unique_ptr<Value> value(static_cast<Value*>(item.release()));
        EXPECT(value->number == arrived[value->lane]++);
        EXPECT(Holds(value->block, value->size, value->number));
        EXPECT(queue.queued_bytes() <= kLanes * kLargestTap);
        value->reservation.reset();
        std::swap(value, kept[i % kept.size()]);
        EXPECT(!value || Holds(value->block, value->size, value->number));
      }
    });
    std::jthread trimmer([&] {
      for (; !done; std::this_thread::sleep_for(200us)) pool.Trim(pool.usage().idle / 2);
    });
    {
      std::vector<std::jthread> producers;
      for (int lane = 0; lane < kLanes; ++lane) {
        producers.emplace_back([&, lane] {
          std::minstd_rand random(lane + 1);
          for (int number = 0; number < kTapsInALane; ++number) {
            auto value = std::make_unique<Value>();
            value->lane = lane, value->number = number, value->polls = random() % 16 == 0;
            value->size = 1 + random() % (number % 50 == 0 ? kLargestTap : 8192);
            value->reservation = queue.Reserve(lane, value->size);
            value->block = pool.Take(value->size);
            std::memset(value->block.get(), number, value->size);
            queue.Push(std::move(value));
            if (number % 500 != 499) continue;
            for (uint64_t mark = queue.Mark(); !queue.WaitUntilFinished(mark, 5ms);) continue;
            EXPECT(arrived[lane] == number + 1);
          }
        });
      }
    }
    EXPECT(queue.queued_bytes() == 0);
    done = true;
    queue.Close();
    consumer.join();
    EXPECT(pool.usage().lent == 0 && pool.usage().idle <= 256 << 10);
  }
  EXPECT(blocks == 0);
}

void ClosingWakesThoseWhoWaitAndDropsWhatIsQueued() {
  for (int round = 0; round < 200; ++round) {
    TapQueue queue(10);
    auto stuck = std::make_unique<Value>();
    stuck->polls = 1 << 30;
    stuck->reservation = queue.Reserve(0, 10);
    queue.Push(std::move(stuck));
    std::jthread producer([&] { EXPECT(queue.Reserve(0, 1) == nullptr); });
    std::jthread consumer([&] { EXPECT(queue.Pop() == nullptr); });
    std::jthread flusher([&] { EXPECT(queue.WaitUntilFinished(queue.Mark(), 1h)); });
    queue.Close();
  }
}

void WorkersCoverEachIndexOnce() {
  Workers workers(4);
  std::vector<std::jthread> callers;
  for (size_t grain : {1, 7, 64}) {
    callers.emplace_back([&workers, grain] {
      for (size_t count = 0; count < 400; ++count) {
        std::vector<int> visits(count);
        workers.For(count, grain, [&](size_t begin, size_t end) {
          while (begin < end) ++visits[begin++];
        });
        EXPECT(static_cast<size_t>(std::ranges::count(visits, 1)) == count);
      }
    });
  }
}

}  // namespace

int main() {
  TapsArriveWholeAndInOrder();
  ClosingWakesThoseWhoWaitAndDropsWhatIsQueued();
  WorkersCoverEachIndexOnce();
  std::puts("passed");
}
