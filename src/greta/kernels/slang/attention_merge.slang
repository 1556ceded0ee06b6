// Merges the splits that attention_decode.slang left in `q`, in the order of their first blocks.
//
// STRIPS workgroups share one query of one head. A thread takes one dimension, and loads BATCH
// splits at a time.
#include "attention.slang"

static const uint STRIP = (V_DIM + STRIPS - 1) / STRIPS;
static const uint THREADS = STRIP > SPLITS ? STRIP : SPLITS;

groupshared float4 peaks[SPLITS / 4];
groupshared float2 weights[SPLITS];  // each split's rescaling factor and softmax total

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let head = workgroup / STRIPS;
    let place = workgroup % STRIPS * THREADS + t;
    let visible = visibleTo(head / a.heads % a.tokens, lengthOf(head / a.heads / a.tokens));
    let first = uint(visible.begin) / BLOCK;
    let used = visible.end > 0 ? min(tiles(visible.end, BLOCK) - first, SPLITS) : 0;
    let partials = floats(a.q).from(wide(head, a.splits) * (DIM + 2));

    // Splits past those in use repeat the last, with no weight.
    let d = min(place, V_DIM - 1);
    float values[BATCH];
    if (used > 0) FOR(i, BATCH) values[i] = partials.read((first + min(i, used - 1)) % SPLITS * (DIM + 2) + d);
    var own = float2(0, UNSEEN);  // the total and the peak of split t
    if (t < used) FOR(i, 2) own[i] = partials.read((first + t) % SPLITS * (DIM + 2) + DIM + i);
    if (t < SPLITS) peaks[t / 4][t % 4] = own.y;
    GroupMemoryBarrierWithGroupSync();

    var peak = UNSEEN;
    FOR(i, SPLITS / 4) peak = max(max(peak, max(peaks[i].x, peaks[i].y)), max(peaks[i].z, peaks[i].w));
    if (t < SPLITS) weights[t] = float2(weightOf(own.y, peak), own.x);
    GroupMemoryBarrierWithGroupSync();

    float sum = 0, total = 0;
    for (uint start = 0; start < used; start += BATCH) {
        let now = values;
        if (start + BATCH < used) FOR(i, BATCH) {
            values[i] = partials.read((first + min(start + BATCH + i, used - 1)) % SPLITS * (DIM + 2) + d);
        }
        FOR(i, BATCH) {
            sum = fma(now[i], weights[start + i].x, sum);
            total = fma(weights[start + i].y, weights[start + i].x, total);
        }
    }
    let normaliser = finish(peak, total, head, head % a.heads, place == 0);
    if (place < V_DIM) Elements(a.out, a.outType).write(wide(head, V_DIM) + d, sum * normaliser);
}
