// Rows of a table by id. A thread takes eight values, and a launch is one segment of the table.
#include "formats.slang"

Eight read(uint row, uint d) {
#ifdef FORMAT
    let table = Packed<FORMAT>(a.table.address, 0, a.stop - a.start, tiles(a.dim, GROUP));
#if defined(PORTABLE) && defined(LOW_BITS)
    // With ZERO left to the offset, a zero would lose its sign.
    let part = d / 8 % EIGHTS;
    let raw = quantised.fetch(table.row(row), table.groups, d / GROUP, part);
    let by = quantised.scaleAndOffset(raw, part);
    var values = quantised.levels(raw, part);
    FOR(i, 8) values[i] = OFFSETS ? values[i] * by.x + by.y : (values[i] - ZERO) * by.x;
    return values;
#else
    return table.read(row, d);
#endif
#else
    return Rows(a.table.address, DType(TABLE_TYPE), a.table.stride).row(row).read8(d, a.dim, ALIGNED);
#endif
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 group : SV_GroupID, uint t : SV_GroupIndex) {
    let across = tiles(a.dim, 8 * THREADS);
    let token = (group.x + a.firstWorkgroup) / across;
    let d = 8 * ((group.x + a.firstWorkgroup) % across * THREADS + t);
    let id = uint64_t(Elements(a.ids.address, a.ids.type).integer(wide(token, a.ids.stride)));
    let known = id < a.vocabulary;
    if (d >= a.dim || (known && (id < a.start || id >= a.stop))) return;
    var values = eight(float4(NAN), float4(NAN));
    if (known) values = read(uint(id) - a.start, d);
    Rows(a.out.address, DType(OUT_TYPE), a.out.stride).row(token).write8(d, a.dim, values, ALIGNED);
}
