// The weighted sum of each row's experts, in rank order. A thread takes one element.
#include "tensors.slang"

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let across = tiles(a.dim, THREADS);
    let row = workgroup / across;
    let d = workgroup % across * THREADS + t;
    if (d >= a.dim) return;
    let residual = a.residual.address != 0 ? a.residual.row(row).read(d) : -0.0;
    float sum = 0;
    FOR(rank, TOP_K) {
        let pair = row * TOP_K + rank;
        sum = fma(a.shares[pair], floats(a.x.address).read(wide(pair, a.x.stride) + d), sum);
    }
    a.out.row(row).write(d, sum + residual);
}
