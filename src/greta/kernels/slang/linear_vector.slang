// Linear for prefill, on the vector units.
#include "linear.slang"
#include "tile_vector.slang"

struct Inputs : ISource {
    Eight read(uint place, uint k) {
        if (k >= a.depth) return {};
        let x = Rows(a.x.address, DType(X_TYPE), a.x.stride);
        return x.row(inputOf(rowIn(place))).read8(k, a.depth, ALIGNED);
    }
};

struct Weights : ISource {
    Packed<FORMAT> packed;

    Eight read(uint row, uint k) {
        if (k >= a.depth) return {};
        return packed.read(row, k);
    }
};

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let down = tiles(places(), TILE);
    let firstRow = workgroup % down * TILE;
    if (rowIn(firstRow) >= a.rows) return;
    multiplyTile(Inputs(), Weights(weightsOf(rowIn(firstRow))), Epilogue(), firstRow, workgroup / down * TILE, a.depth, t);
}
