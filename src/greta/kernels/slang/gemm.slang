// Batched GEMM: a @ b.T, followed by an epilogue.
//
// The vector units read any strides. For the matrix units (SUBGROUP is set), a and b come from
// stage.slang.
#include "epilogue.slang"
#ifdef SUBGROUP
#include "tile_matrix.slang"
#else
#include "tile_vector.slang"
static const uint TILE_ROWS = TILE, TILE_COLUMNS = TILE;
#endif

struct Result : ISink {
    uint batch;

    float2 finished(uint row, uint first, float2 sums) {
        let among = batch * a.m + min(row, a.m - 1);
        var y = sums;
        FOR(i, 2) {
#ifdef SUBGROUP
            y[i] *= a.aScales[among];
            y[i] *= a.bScales[wide(batch, a.columns) + min(first + i, a.columns - 1)];
#endif
            y[i] = resultAt(among, first + i, y[i], 0);
        }
        return y;
    }

    void store(uint row, uint first, float2 values) {
        if (row < a.m) FOR(i, 2) storeAt(batch * a.m + row, first + i, values[i]);
    }
};

#ifdef SUBGROUP
Packed<f16> staged(Matrices x, uint batch, uint rows) {
    return { x.address + 2 * wide(batch, x.batchStride), 0, rows, tiles(a.depth, GROUP) };
}
#else
struct Strided : ISource {
    Matrices x;
    uint batch, rows;

    Eight read(uint row, uint k) {
        Eight values = {};
        FOR(i, 8) if (row < rows && k + i < a.depth) values[i] = x.read(batch, row, k + i);
        return values;
    }
};
#endif

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let down = tiles(a.m, TILE_ROWS);
    let across = tiles(a.columns, TILE_COLUMNS);
    let batch = workgroup / down / across;
    let row = workgroup % down * TILE_ROWS;
    let column = workgroup / down % across * TILE_COLUMNS;
#ifdef SUBGROUP
    multiplyTile(staged(a.a, batch, a.m), staged(a.b, batch, a.columns), float2(1), Result(batch), row, column, t);
#else
    multiplyTile(Strided(a.a, batch, a.m), Strided(a.b, batch, a.columns), Result(batch), row, column, a.depth, t);
#endif
}
