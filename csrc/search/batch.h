// The searches running on one stream. Sentences join and leave between any two steps.
#pragma once

#include "search/workspace.h"

namespace knnmt {

// The decoder rows that a search is likely to need at a step.
int expected_rows(const SearchRules& rules);

class Batch {
 public:
  Batch(Workspace& workspace, int sweep_steps) : work_(workspace), sweep_steps_(sweep_steps) {}

  void admit(const Jobs& jobs);
  // Moves every search one token on, and finishes the jobs that end or were cancelled.
  void step();
  Jobs jobs() const;

  bool empty() const { return searches_.empty(); }
  int expected_rows() const { return expected_rows_; }
  int source_tokens() const { return source_tokens_; }

 private:
  struct Search {
    std::shared_ptr<Job> job;
    Buffer beam;
    size_t beam_bytes;
    int live;
    std::vector<int32_t> source_entries, target_entries;
    int steps = 0;
  };

  // Rows whose searches retrieve and mix in the same way.
  struct Group {
    const Request* request;
    int first, count;
  };

  void select(const std::vector<Group>& groups, SelectOp op);
  void apply_mixer(const Group& group, const Neighbors& neighbors, float* logits);
  void retire();
  void sweep(Search& search, const Beam& beam);

  Workspace& work_;
  const int sweep_steps_;
  std::vector<Search> searches_;
  int expected_rows_ = 0, source_tokens_ = 0;
  Scratch<ActiveBeam> active_;
  Scratch<Row> rows_;
  Scratch<int32_t> entries_, live_;
  Scratch<Candidate> candidates_;
};

}  // namespace knnmt
