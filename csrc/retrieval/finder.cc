#include "retrieval/finder.h"

#include <numeric>

#include "cpu/best.h"
#include "cpu/linear.h"

namespace knnmt {
namespace {

using cpu::PackedMatrix;
using cpu::Precision;

float squared_norm(const float* x, int width) { return std::inner_product(x, x + width, x, 0.f); }

// |query - point|^2 = |query|^2 - 2 * score, where score = query . point - |point|^2 / 2.
PackedMatrix pack_points(const float* points, int size, int width) {
  std::vector<float> bias(size);
  for (int i = 0; i < size; ++i) bias[i] = -squared_norm(points + size_t(i) * width, width) / 2;
  const LinearView view{points, bias.data(), size, width};
  return PackedMatrix({&view, 1}, Precision::kInt8);
}

class FlatFinder : public Finder {
 public:
  FlatFinder(const float* points, int size, int width)
      : points_(pack_points(points, size, width)) {}

  void find(const float* queries, int rows, int count, float* distances,
            int64_t* ids) const override {
    constexpr int kRowsAtOnce = 24;  // their scores stay in the cache
    thread_local cpu::HostScratch<float> scratch;
    const size_t size = points_.outputs, width = points_.inputs;
    float* scores = scratch.reserve((kRowsAtOnce + 1) * size);
    float* maxima = scores + kRowsAtOnce * size;
    std::vector<Candidate> best(count);
    for (int row = 0; row < rows; ++row) {
      const float* query = queries + row * width;
      if (row % kRowsAtOnce == 0)
        cpu::linear({&points_, query, std::min(kRowsAtOnce, rows - row), scores});
      const float* own = scores + row % kRowsAtOnce * size;
      cpu::kernels().block_maxima(own, size, maxima);
      cpu::BestList::empty(best.data(), count).scan(own, size, maxima, [](int) { return true; });
      const float norm = squared_norm(query, width);
      for (const Candidate& point : best) {
        *distances++ = norm - 2 * point.log_prob;
        *ids++ = point.token;
      }
    }
  }

 private:
  PackedMatrix points_;
};

class FaissFinder : public Finder {
 public:
  explicit FaissFinder(const FaissIndex& index) : index_(index) {}

  void find(const float* queries, int rows, int count, float* distances,
            int64_t* ids) const override {
    index_.search(rows, queries, count, distances, ids);
  }

 private:
  FaissIndex index_;
};

class ListFinder : public Finder {
 public:
  ListFinder(const FaissIndex& index, const LinearView& projection, const float* centroids,
             int lists, int probes)
      : index_(index),
        projection_({&projection, 1}, Precision::kInt8),
        centroids_(centroids, lists, projection.outputs),
        probes_(probes) {
    if (!index.takes_lists()) throw std::runtime_error("it exports no search_preassigned");
  }

  void find(const float* queries, int rows, int count, float* distances,
            int64_t* ids) const override {
    std::vector<float> projected(size_t(rows) * projection_.outputs);
    std::vector<float> list_distances(size_t(rows) * probes_);
    std::vector<int64_t> lists(size_t(rows) * probes_);
    cpu::linear({&projection_, queries, rows, projected.data()});
    centroids_.find(projected.data(), rows, probes_, list_distances.data(), lists.data());
    // Faiss makes aligned tables for each call. Large ones leave holes that glibc seldom reuses.
    constexpr int kRowsAtOnce = 16;
    for (size_t row = 0; row < size_t(rows); row += kRowsAtOnce) {
      index_.search_lists(std::min<int>(kRowsAtOnce, rows - row),
                          &projected[row * projection_.outputs], count, &lists[row * probes_],
                          &list_distances[row * probes_], distances + row * count,
                          ids + row * count);
    }
  }

 private:
  FaissIndex index_;
  PackedMatrix projection_;
  FlatFinder centroids_;
  int probes_;
};

}  // namespace

std::shared_ptr<Finder> make_flat_finder(const float* points, int size, int width) {
  return std::make_shared<FlatFinder>(points, size, width);
}

std::shared_ptr<Finder> make_faiss_finder(const FaissIndex& index) {
  return std::make_shared<FaissFinder>(index);
}

std::shared_ptr<Finder> make_list_finder(const FaissIndex& index, const LinearView& projection,
                                         const float* centroids, int lists, int probes) {
  return std::make_shared<ListFinder>(index, projection, centroids, lists, probes);
}

}  // namespace knnmt
