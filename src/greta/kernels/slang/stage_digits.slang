// Quantises rows to Digits. Each workgroup recomputes its row's RMSNorm factor.
static const uint SPAN = THREADS / EIGHTS;
#include "rounding.slang"

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let groups = tiles(a.depth, GROUP);
    let across = tiles(groups, SPAN);
    let row = (id.x + a.firstWorkgroup) / across;
    let first = (id.x + a.firstWorkgroup) % across * SPAN;
    roundGroups(row, first, t);
    if (t >= SPAN || first + t >= groups) return;
    let digits = finishedGroup(t);
    FOR(i, Digits.VECTORS) store16(Digits.locate(a.staged, row, groups, first + t, i), digits.vectors[i]);
}
