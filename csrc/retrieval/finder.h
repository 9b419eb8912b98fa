// Proposes the entries that may be nearest to a query. Distances here are estimates.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "retrieval/faiss_index.h"

namespace knnmt {

class Finder {
 public:
  virtual ~Finder() = default;

  // `distances` and `ids` are [rows, count], nearest first; missing entries have id -1.
  virtual void find(const float* queries, int rows, int count, float* distances,
                    int64_t* ids) const = 0;
};

// Compares a query with every one of `points` [size, width], in one int8 product.
std::shared_ptr<Finder> make_flat_finder(const float* points, int size, int width);

// Leaves everything to Faiss.
std::shared_ptr<Finder> make_faiss_finder(const FaissIndex& index);

// Projects the query and picks `probes` lists in our own kernels, whose results do not change with
// the batch as Faiss's do; Faiss then scans the lists. `centroids` is [lists, projection.outputs].
std::shared_ptr<Finder> make_list_finder(const FaissIndex& index, const LinearView& projection,
                                         const float* centroids, int lists, int probes);

}  // namespace knnmt
