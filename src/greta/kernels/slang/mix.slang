// The weighted sum of each row's experts, in rank order. A thread takes one element. Unless
// WEIGHTED, every routing weight (share) is 1.
#include "tensors.slang"

#ifdef PORTABLE
#include "portable.slang"
float addTerm(float sum, float share, float x) { return sum + tidy(share) * tidy(x); }
float addResidual(float sum, float residual) { return tidy(tidy(sum) + tidy(residual)); }
#else
float addTerm(float sum, float share, float x) { return fma(share, x, sum); }
float addResidual(float sum, float residual) { return sum + residual; }
#endif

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
        let share = WEIGHTED ? a.shares[pair] : 1;
        sum = addTerm(sum, share, floats(a.x.address).read(wide(pair, a.x.stride) + d));
    }
    a.out.row(row).write(d, addResidual(sum, residual));
}
