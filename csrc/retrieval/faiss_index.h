// Calls a Faiss index that Python built, without linking Faiss.
//
// The wheels ship no headers and promise no ABI, so functions are found by their symbols at run
// time. knnmt/store/index.py checks the results against Faiss's own before it trusts them.
#pragma once

#include <cstdint>
#include <string>

namespace knnmt {

class FaissIndex {
 public:
  // `library` is the file of Faiss's loaded Python module, `index` a faiss::Index* and `parameters`
  // a faiss::SearchParameters* or null. Throws std::runtime_error naming the step that failed.
  FaissIndex(const std::string& library, const void* index, const void* parameters);

  // Missing neighbours get id -1. Runs on the calling thread alone.
  void search(int64_t rows, const float* queries, int64_t k, float* distances, int64_t* ids) const;

  // Whether the index is an IVF whose lists we can choose ourselves.
  bool takes_lists() const { return search_lists_ != nullptr; }
  // `lists` and `list_distances` are [rows, the parameters' nprobe].
  void search_lists(int64_t rows, const float* queries, int64_t k, const int64_t* lists,
                    const float* list_distances, float* distances, int64_t* ids) const;

 private:
  using Search = void (*)(const void* index, int64_t rows, const float* queries, int64_t k,
                          float* distances, int64_t* ids, const void* parameters);
  using SearchLists = void (*)(const void* index, int64_t rows, const float* queries, int64_t k,
                               const int64_t* lists, const float* list_distances, float* distances,
                               int64_t* ids, bool store_pairs, const void* parameters, void* stats);
  using SetThreads = void (*)(int);

  void use_one_thread() const;

  const void *index_, *parameters_;
  Search search_ = nullptr;
  SearchLists search_lists_ = nullptr;
  SetThreads set_threads_[2];
};

}  // namespace knnmt
