#pragma once

#include "cpu/matrix.h"

namespace knnmt::cpu {

std::unique_ptr<Device> make_device(Precision precision, int threads);

}  // namespace knnmt::cpu
