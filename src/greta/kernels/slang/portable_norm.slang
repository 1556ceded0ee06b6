// Norms in the portable arithmetic. A workgroup takes a row.
#include "portable_mean.slang"

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let row = id.x + a.firstWorkgroup;
    let x = a.x.row(row);
    float centre = 0;
    if (a.centre != 0) centre = tidy(mean(x, a.dim, 0, false, t));
    let inverseRms = inverseRoot(mean(x, a.dim, centre, true, t) + tidy(a.eps));
    for (uint d = t; d < a.dim; d += THREADS) {
        var y = tidy(tidy(tidy(x.read(d)) - centre) * inverseRms);
        if (a.weight != nullptr) y = y * tidy(a.weight[d]);
        if (a.bias != nullptr) y = y + tidy(a.bias[d]);
        a.out.row(row).write(d, tidy(y));
    }
}
