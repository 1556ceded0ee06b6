// The matrix units: fragments of SIDE x SIDE, each held by a subgroup of SUBGROUP threads.
//
// A fragment's layout across threads is opaque, so fragments are loaded and stored through shared
// memory. The arrays there are of uint4, which lets the driver use its widest loads.
#pragma once
#include "tensors.slang"
using namespace linalg;

typealias LeftFragment = CoopMat<half, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixA>;
typealias RightFragment = CoopMat<half, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixB>;
typealias SumFragment =
    CoopMat<float, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixAccumulator>;

static const CoopMatMatrixLayout BY_ROWS = CoopMatMatrixLayout.RowMajor;
static const CoopMatMatrixLayout BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

// Only lavapipe has fragments under 16, and it compiles each product slowly.
#if SIDE < 16
#define FOR_PRODUCTS(i, count) [loop] for (uint i = 0; i < (count); i++)
#else
#define FOR_PRODUCTS FOR
#endif

uint subgroupIndex() {
    return spirv_asm { OpCapability GroupNonUniform; result:$$uint = OpLoad builtin(SubgroupId:uint) };
}

// A barrier for shared memory that only this subgroup uses. lavapipe makes it a workgroup barrier,
// so every subgroup must execute the same number of these.
void subgroupBarrier() {
    spirv_asm { OpControlBarrier Subgroup Workgroup AcquireRelease|WorkgroupMemory };
}

uint4 halvesOf(Eight values) {
    uint4 pairs;
    FOR(i, 4) pairs[i] = bit_cast<uint>(half2(float2(values[2 * i], values[2 * i + 1])));
    return pairs;
}

Eight times(Eight values, float factor) {
    FOR(i, 8) values[i] *= factor;
    return values;
}
