// Linear for prefill, on the vector units.
#include "linear.slang"
#include "tile_vector.slang"

struct Inputs : ISource {
    Eight read(uint row, uint k) {
        if (k >= a.depth) return {};
        let x = Rows(a.x.address, DType(X_TYPE), a.x.stride);
        return x.row(min(row, a.rows - 1)).read8(k, a.depth, ALIGNED);
    }
};

struct Weights : ISource {
    Eight read(uint row, uint k) {
        if (k >= a.depth) return {};
        return FORMAT.decode(FORMAT.fetch(weights().row(row), k, weights().groups));
    }
};

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let group = id.x + a.firstGroup;
    let down = tiles(a.rows, TILE);
    multiplyTile(Inputs(), Weights(), Epilogue(), group % down * TILE, group / down * TILE, a.depth, t);
}
