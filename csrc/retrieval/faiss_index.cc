#include "retrieval/faiss_index.h"

#include <dlfcn.h>
#include <unistd.h>

#include <memory>
#include <stdexcept>

namespace knnmt {
namespace {

constexpr char kFlatTable[] = "_ZTVN5faiss9IndexFlatE";
constexpr char kFlatSearch[] = "_ZNK5faiss9IndexFlat6searchElPKflPfPlPKNS_16SearchParametersE";
// The virtual table of each class whose lists we can choose, and how its function's symbol begins.
constexpr const char* kListSearchers[][2] = {
    {"_ZTVN5faiss18IndexIVFPQFastScanE",
     "_ZNK5faiss16IndexIVFFastScan18search_preassignedElPKflPKlS2_"},
    {"_ZTVN5faiss23IndexIVFScalarQuantizerE",
     "_ZNK5faiss8IndexIVF18search_preassignedElPKflPKlS2_"},
    {"_ZTVN5faiss3gpu26GpuIndexIVFScalarQuantizerE",
     "_ZNK5faiss3gpu11GpuIndexIVF18search_preassignedElPKflPKlS3_"},
};
constexpr char kLaterParameters[] = "PfPlbPKNS_19SearchParametersIVFEPNS_13IndexIVFStatsE";
constexpr char kInterruptHook[] = "_ZN5faiss17InterruptCallback8instanceE";
constexpr int kSlotsToTry = 24;

// A virtual table's symbol points two words before its first function.
void* const* functions_of(void* table) { return static_cast<void* const*>(table) + 2; }

}  // namespace

// Laid out as faiss::InterruptCallback.
struct InterruptHook {
  virtual bool want_interrupt() = 0;
  virtual ~InterruptHook() = default;
};

// Faiss's own hook takes Python's lock to look for a signal, even
// in the middle of a search. Python hears signals on the main thread alone, so no other need ask.
struct MainThreadInterrupts : InterruptHook {
  bool want_interrupt() override { return gettid() == getpid() && original->want_interrupt(); }

  static void install(void* library) {
    auto* hook = static_cast<InterruptHook**>(dlsym(library, kInterruptHook));
    auto own = std::make_unique<MainThreadInterrupts>();
    const auto table = [](const void* object) { return *static_cast<void* const*>(object); };
    if (!hook || !*hook || table(*hook) == table(own.get())) return;
    own->original.reset(*hook);
    *hook = own.release();
  }

  std::unique_ptr<InterruptHook> original;
};

FaissIndex::FaissIndex(const std::string& library, const void* index, const void* parameters)
    : index_(index), parameters_(parameters) {
  // The handle is never closed: Python does not unload extension modules either.
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (!handle) throw std::runtime_error("its library is not loaded");
  void* flat_table = dlsym(handle, kFlatTable);
  void* flat_search = dlsym(handle, kFlatSearch);
  if (!flat_table || !flat_search) throw std::runtime_error("it exports no IndexFlat::search");

  // `search` moves between releases, but it has the same slot in every index class.
  void* const* own = *static_cast<void* const* const*>(index);
  for (int slot = 0; slot < kSlotsToTry && !search_; ++slot) {
    if (functions_of(flat_table)[slot] == flat_search)
      search_ = reinterpret_cast<Search>(own[slot]);
  }
  if (!search_) throw std::runtime_error("search is not in its virtual table");

  // Only for these very classes: a subclass could override the function.
  for (const auto& [table_name, function] : kListSearchers) {
    void* table = dlsym(handle, table_name);
    if (!table || own != functions_of(table)) continue;
    const std::string symbol = std::string(function) + kLaterParameters;
    search_lists_ = reinterpret_cast<SearchLists>(dlsym(handle, symbol.c_str()));
  }

  MainThreadInterrupts::install(handle);

  // Which OpenMP runtime Faiss is bound to depends on what was imported before it.
  set_threads_[0] = reinterpret_cast<SetThreads>(dlsym(handle, "omp_set_num_threads"));
  set_threads_[1] = reinterpret_cast<SetThreads>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
}

void FaissIndex::use_one_thread() const {
  for (const SetThreads set_threads : set_threads_) {
    if (set_threads) set_threads(1);
  }
}

void FaissIndex::search(int64_t rows, const float* queries, int64_t k, float* distances,
                        int64_t* ids) const {
  use_one_thread();
  search_(index_, rows, queries, k, distances, ids, parameters_);
}

void FaissIndex::search_lists(int64_t rows, const float* queries, int64_t k, const int64_t* lists,
                              const float* list_distances, float* distances, int64_t* ids) const {
  use_one_thread();
  search_lists_(index_, rows, queries, k, lists, list_distances, distances, ids, false, parameters_,
                nullptr);
}

}  // namespace knnmt
