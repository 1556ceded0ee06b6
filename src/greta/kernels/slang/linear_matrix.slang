// Linear for prefill, on the matrix units. x comes from stage.slang.
#include "linear.slang"
#include "tile_matrix.slang"

struct Rescaled : ISink {
    void put(uint row, uint column, float2 sums) {
        let factor = floats(a.norm).read(min(row, a.rows - 1));
        Epilogue().put(row, column, sums * (factor / float2(a.fit, a.upFit)));
    }
};

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let group = id.x + a.firstGroup;
    let down = tiles(a.rows, TILE_ROWS);
    let x = Packed<f16>(a.x.address, 0, a.rows, tiles(a.depth, GROUP));
    let fits = float2(a.fit, a.upFit);
    multiplyTile(x, weights(), fits, Rescaled(), group % down * TILE_ROWS, group / down * TILE_COLUMNS, t);
}
