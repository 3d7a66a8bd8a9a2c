#include "plan/constants.h"

#include <atomic>
#include <mutex>

namespace jq {
namespace {

using ArrangementKey = std::pair<std::string, std::vector<int64_t>>;

struct Arranged;

struct Constants {
  std::shared_mutex loans_mutex;
  std::multimap<std::string, LentBytes, std::less<>> loans;

  std::mutex arranged_mutex;
  std::map<ArrangementKey, std::weak_ptr<Arranged>> arranged;
  std::atomic<int64_t> arranged_bytes{0};

  // It is never destroyed, since plans and loans may outlive this library's other objects.
  static Constants& get() {
    static Constants& constants = *new Constants;
    return constants;
  }
};

struct Arranged {
  explicit Arranged(ArrangementKey key) : key(std::move(key)) {}
  ~Arranged() {
    Constants& constants = Constants::get();
    constants.arranged_bytes -= size;
    const std::lock_guard lock(constants.arranged_mutex);
    // Another plan may have made the same constant again in the meantime.
    const auto entry = constants.arranged.find(key);
    if (entry != constants.arranged.end() && entry->second.expired()) {
      constants.arranged.erase(entry);
    }
  }

  const ArrangementKey key;
  std::mutex filling;
  std::optional<AlignedBytes> bytes;
  int64_t size = 0;
};

std::shared_ptr<Arranged> find_or_add(const ArrangementKey& key) {
  Constants& constants = Constants::get();
  const std::lock_guard lock(constants.arranged_mutex);
  std::weak_ptr<Arranged>& entry = constants.arranged[key];
  std::shared_ptr<Arranged> found = entry.lock();
  if (!found) entry = found = std::make_shared<Arranged>(key);
  return found;
}

size_t checksum_of(const LentBytes& bytes) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(bytes.data), static_cast<size_t>(bytes.size)});
}

}  // namespace

Loan::Loan(std::string digest, LentBytes bytes) {
  bytes.checksum = checksum_of(bytes);
  Constants& constants = Constants::get();
  const std::lock_guard lock(constants.loans_mutex);
  entry_ = constants.loans.emplace(std::move(digest), bytes);
}

Loan::~Loan() {
  Constants& constants = Constants::get();
  const std::lock_guard lock(constants.loans_mutex);
  constants.loans.erase(entry_);
}

Borrower::Borrower() : lock_(Constants::get().loans_mutex) {}

std::optional<LentBytes> Borrower::find(std::string_view digest) const {
  for (auto [loan, end] = Constants::get().loans.equal_range(digest); loan != end; ++loan) {
    if (checksum_of(loan->second) == loan->second.checksum) return loan->second;
  }
  return std::nullopt;
}

SharedBytes arranged_constant(std::string_view digest, const std::vector<int64_t>& arrangement,
                              int64_t size, const std::function<void(uint8_t*)>& fill) {
  ArrangementKey key = {std::string(digest), arrangement};
  key.second.push_back(size);
  const std::shared_ptr<Arranged> shared = find_or_add(key);
  if (const std::lock_guard lock(shared->filling); !shared->bytes) {
    fill(shared->bytes.emplace(size).data());
    Constants::get().arranged_bytes += shared->size = size;
  }
  return {shared, &*shared->bytes};
}

int64_t arranged_bytes() { return Constants::get().arranged_bytes; }

}  // namespace jq
