// Matches the tasks that a thread pool starts with the teams that want helpers.
//
// A task belongs to no call. When it starts, it joins whichever team has a vacancy, and otherwise
// it ends. So the tasks that wait in a busy pool serve later calls, and the pool never holds more
// of them than there were vacancies at one time.
#pragma once

#include <functional>
#include <memory>

#include "runtime/team.h"

namespace jq {

struct ThreadPool {
  virtual int64_t threads() const = 0;
  // The task may start late, never, or at once on the calling thread. That thread may be one of
  // the pool's own.
  virtual void schedule(std::function<void()> task) = 0;
};

// Opens `count` vacancies in the team, and schedules as many tasks as are not waiting already.
void recruit(ThreadPool&, const std::shared_ptr<Team>&, int64_t count);
// Closes the team's vacancies, and sends its helpers back to their pool.
void disband(const std::shared_ptr<Team>&);

}  // namespace jq
