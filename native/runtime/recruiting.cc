#include "runtime/recruiting.h"

#include <mutex>
#include <utility>
#include <vector>

namespace jq {
namespace {

// XLA does not say which pool a call has, so all pools share this.
struct Vacancies {
  std::mutex mutex;
  std::vector<std::shared_ptr<Team>> teams;  // A team stands here once for each vacancy.
  int64_t waiting_tasks = 0;

  // It is never destroyed, since a pool may drop its tasks while the process exits.
  static Vacancies& get() {
    static Vacancies& vacancies = *new Vacancies;
    return vacancies;
  }
};

// A task that starts inside `schedule` is on a leader's thread, and would wait there for ever.
thread_local bool is_scheduling = false;

// It counts as waiting until it starts, or until the pool drops it.
class Recruit {
 public:
  Recruit() = default;
  Recruit(const Recruit&) = delete;
  ~Recruit() {
    if (is_waiting_) stop_waiting(false);
  }

  // Gives false if each vacancy has a task already.
  bool start_waiting() {
    Vacancies& vacancies = Vacancies::get();
    const std::lock_guard lock(vacancies.mutex);
    is_waiting_ = vacancies.waiting_tasks < static_cast<int64_t>(vacancies.teams.size());
    vacancies.waiting_tasks += is_waiting_;
    return is_waiting_;
  }

  void start() {
    if (const auto team = stop_waiting(!is_scheduling)) team->help();
  }

 private:
  // Gives the team whose vacancy it has taken, if any.
  std::shared_ptr<Team> stop_waiting(bool can_help) {
    Vacancies& vacancies = Vacancies::get();
    const std::lock_guard lock(vacancies.mutex);
    is_waiting_ = false;
    --vacancies.waiting_tasks;
    if (!can_help || vacancies.teams.empty()) return nullptr;
    std::shared_ptr<Team> team = std::move(vacancies.teams.back());
    vacancies.teams.pop_back();
    return team;
  }

  bool is_waiting_ = false;
};

class Scheduling {
 public:
  Scheduling() : was_scheduling_(std::exchange(is_scheduling, true)) {}
  ~Scheduling() { is_scheduling = was_scheduling_; }

 private:
  const bool was_scheduling_;
};

}  // namespace

void recruit(ThreadPool& pool, const std::shared_ptr<Team>& team, int64_t count) {
  {
    Vacancies& vacancies = Vacancies::get();
    const std::lock_guard lock(vacancies.mutex);
    vacancies.teams.insert(vacancies.teams.end(), count, team);
  }
  const Scheduling scheduling;
  for (; count > 0; --count) {
    auto task = std::make_shared<Recruit>();
    if (!task->start_waiting()) return;
    pool.schedule([task = std::move(task)] { task->start(); });
  }
}

void disband(const std::shared_ptr<Team>& team) {
  team->dismiss();
  Vacancies& vacancies = Vacancies::get();
  const std::lock_guard lock(vacancies.mutex);
  auto& teams = vacancies.teams;
  teams.erase(std::remove(teams.begin(), teams.end(), team), teams.end());
}

}  // namespace jq
