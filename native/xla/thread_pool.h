// Lends XLA's threads to an executor.
#pragma once

#include "runtime/executor.h"
#include "xla/ffi/api/ffi.h"

namespace jq {

class XlaThreads final : public ThreadPool {
 public:
  explicit XlaThreads(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  int64_t threads() const override { return pool_.num_threads(); }
  void schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }

 private:
  xla::ffi::ThreadPool& pool_;
};

}  // namespace jq
