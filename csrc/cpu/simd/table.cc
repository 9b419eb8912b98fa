// Compiled once for each instruction set, which KNNMT_TABLE and KNNMT_ISA_NAME name.
#include "cpu/simd/attention.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/sparse.h"

namespace knnmt::cpu {

extern constinit const Kernels KNNMT_TABLE = {
    .name = KNNMT_ISA_NAME,
    .lanes = kLanes,
    .normalize = normalize,
    .quantize = quantize,
    .quantize_signed = quantize_signed,
    .list_terms = list_terms,
    .multiply_float = multiply<FloatTile>,
    .multiply_int8 = multiply<Int8Tile>,
    .multiply_sparse = multiply_sparse,
    .sparse_strip = kSparseStrip,
    .store_halves = store_halves,
    .attend_floats = attend<float>,
    .attend_halves = attend<uint16_t>,
    .block_maxima = block_maxima,
    .sum_exp = sum_exp,
    .rough_sum_exp = rough_sum_exp,
    .count_above = count_above,
    .list_above = list_above,
    .rescale = rescale,
    .dot_rows = dot_rows,
    .distance_float = distance_float,
    .distance_int8 = distance_int8,
};

}  // namespace knnmt::cpu
