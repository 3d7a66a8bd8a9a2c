// The constants of plans, which stay out of the text of compiled programs.
//
// A program names each constant by the digest of its bytes, so it can never meet other weights than
// those it was compiled for. Python lends the bytes. A plan reads them only while it is prepared,
// and what it makes of them is shared with every other plan that needs the same.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "runtime/aligned.h"

namespace jq {

struct LentBytes {
  const uint8_t* data;
  int64_t size;
  size_t checksum = 0;  // It shows whether the owner has changed the bytes in place since.
};

// Offers the bytes under their digest for as long as it lives.
class Loan {
 public:
  Loan(std::string digest, LentBytes);
  Loan(const Loan&) = delete;
  ~Loan();

 private:
  std::multimap<std::string, LentBytes, std::less<>>::iterator entry_;
};

// No loan ends while this lives.
class Borrower {
 public:
  Borrower();

  // Passes over any loan whose bytes no longer are those of the digest.
  std::optional<LentBytes> find(std::string_view digest) const;

 private:
  std::shared_lock<std::shared_mutex> lock_;
};

using SharedBytes = std::shared_ptr<const AlignedBytes>;

// Gives a constant in the arrangement that `arrangement` identifies. Unless some plan still has it,
// `fill` makes it from `size` zeros. It is freed with the last plan that holds it.
SharedBytes arranged_constant(std::string_view digest, const std::vector<int64_t>& arrangement,
                              int64_t size, const std::function<void(uint8_t*)>& fill);

// The bytes of all arranged constants, so that a test can prove that they are shared and freed.
int64_t arranged_bytes();

}  // namespace jq
