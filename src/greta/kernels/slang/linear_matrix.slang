// Linear for prefill, on the matrix units. x comes from stage.slang.
#include "linear.slang"
#include "tile_matrix.slang"

struct Inputs : IRows {
    Address row(uint place) { return a.x.row(inputOf(rowIn(place))).address; }
};

struct Rescaled : ISink {
    float2 finished(uint place, uint column, float2 sums) {
        let factor = a.norm[inputOf(rowIn(place))];
        return Epilogue().finished(place, column, sums * (factor * (1 / float2(a.fit, a.upFit))));
    }

    void store(uint place, uint column, float2 values) { Epilogue().store(place, column, values); }
};

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let down = tiles(places(), TILE_ROWS);
    let firstRow = workgroup % down * TILE_ROWS;
    if (rowIn(firstRow) >= a.rows) return;
    let fits = float2(a.fit, a.upFit);
    multiplyTile(Inputs(), weightsOf(rowIn(firstRow)), fits, Rescaled(), firstRow, workgroup / down * TILE_COLUMNS, t);
}
