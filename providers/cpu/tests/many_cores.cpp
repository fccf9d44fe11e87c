// Puts a pool of 64 threads through the check that the argument names, whatever the machine has.
// Tasks wait for each other, so a check passes only if its threads really work at the same time.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>

#include "runtime/team.h"

namespace epkit {
namespace {

constexpr int kCores = 64;

void expect(bool holds, const char* what) {
  if (!holds) {
    std::fprintf(stderr, "not so: %s\n", what);
    std::_Exit(1);
  }
}

void wait_until(const std::function<bool()>& holds, const char* what) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!holds()) {
    expect(std::chrono::steady_clock::now() < deadline, what);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// Each caller gets a team, and none starts before all have theirs.
void with_callers(ThreadPool& pool, int callers, const std::function<void(Team&, int)>& call) {
  std::atomic<int> begun = 0, ended = 0;
  std::vector<std::jthread> threads;
  for (int caller = 0; caller < callers; ++caller) {
    threads.emplace_back([&, caller] {
      Team team(pool);
      ++begun;
      wait_until([&] { return begun == callers; }, "all callers begin");
      call(team, caller);
      ++ended;
      wait_until([&] { return ended == callers; }, "all callers end");
    });
  }
}

void runs_share_all_cores_evenly(ThreadPool& pool) {
  for (const int callers : {1, 4, 16, kCores}) {
    std::atomic<int> working = 0;
    with_callers(pool, callers, [&](Team& team, int) {
      team.run(kCores, kCores, [&](int64_t, int seat) {
        expect(seat < kCores / callers, "a run keeps to its share");
        ++working;
        wait_until([&] { return working >= kCores; }, "every core has work");
      });
    });
  }
}

void a_job_takes_up_helpers_that_another_frees(ThreadPool& pool) {
  std::atomic<int> in_first = 0;
  std::atomic<bool> second_began = false, second_was_helped = false;
  std::jthread first([&] {
    Team(pool).run(kCores, kCores, [&](int64_t, int) {
      ++in_first;
      wait_until([&] { return second_began.load(); }, "the second job begins");
    });
  });
  wait_until([&] { return in_first == kCores; }, "the first job has every helper");
  Team(pool).run(30'000, 2, [&](int64_t, int seat) {
    second_began = true;
    if (seat > 0) {
      second_was_helped = true;
    } else if (!second_was_helped) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  expect(second_was_helped, "a helper joins the second job");
}

void each_index_runs_once_and_errors_arrive(ThreadPool& pool) {
  with_callers(pool, 3, [&](Team& team, int caller) {
    for (int job = 1; job <= 60; ++job) {
      const int count = job * job, threads = 1 + 7 * job % kCores;
      const int failing = job % 5 == 0 ? count / 2 : -1;
      std::vector<int> calls(count);
      std::vector<std::atomic<bool>> is_taken(threads);
      bool threw = false;
      try {
        team.run(count, threads, [&](int64_t index, int seat) {
          expect(!is_taken.at(seat).exchange(true), "a seat has one thread");
          ++calls[index];
          std::this_thread::yield();
          is_taken[seat] = false;
          if (index == failing) {
            throw std::domain_error("planted");
          }
        });
      } catch (const std::domain_error&) {
        threw = true;
      }
      expect(threw == (failing >= 0), "the caller gets the error");
      const auto [fewest, most] = std::ranges::minmax(calls);
      expect(most == 1 && (threw || fewest == 1), "each index runs once");
      if (caller == 0 && job % 20 == 0) {
        pool.retire_idle_helpers();
      }
    }
  });
}

}  // namespace
}  // namespace epkit

int main(int, char** arguments) {
  using namespace epkit;
  const std::map<std::string, void (*)(ThreadPool&)> checks = {
      {"sharing", runs_share_all_cores_evenly},
      {"late helpers", a_job_takes_up_helpers_that_another_frees},
      {"indices", each_index_runs_once_and_errors_arrive},
  };
  ThreadPool pool(kCores);
  checks.at(arguments[1])(pool);
}
