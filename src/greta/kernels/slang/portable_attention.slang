// Attention in the portable arithmetic. A workgroup takes HEADS heads of one token that share their
// keys.
//
// Each block of keys has its own softmax, and blocks are merged in ascending order. With SPLITS, up
// to that many workgroups share the blocks and write them to `out`; a MERGE launch then reads them
// as `q`.
//
// A workgroup is four teams of KEYS threads. In both matmuls, a team computes a quarter of the
// chains for all heads. In the softmax and the merge, a team handles one head; spare teams repeat
// the last head.
#include "attention.slang"
#include "portable.slang"

static const uint TEAMS = 4;
static const uint RUNS = KEYS / RUN;
static const uint EACH = WIDTH / RUN / TEAMS;  // a team's runs of a query. WIDTH is a power of two.
static const uint OWN = (DIM + KEYS - 1) / KEYS;  // the dimensions of a thread, KEYS apart

struct Partial {
    float sums[OWN];
    float mass, peak;

    [mutating] void merge(Partial block) {
        let higher = max(peak, block.peak);
        let old = portableExp2(peak - higher);
        let fresh = portableExp2(block.peak - higher);
        FOR(i, OWN) sums[i] = tidy(sums[i] * old + block.sums[i] * fresh);
        mass = mass * old + block.mass * fresh;
        peak = higher;
    }
};

groupshared Eight shortened[HEADS][WIDTH / RUN];
groupshared uint64_t valuesAt[KEYS];
// Each team's partial sums: first of q.k, then of the weighted values.
groupshared float quarters[TEAMS][HEADS][OWN * KEYS];
groupshared float scores[TEAMS][KEYS];
groupshared Eight weights[TEAMS][RUNS];

float sumOfTeams(uint head, uint at) {
    float parts[TEAMS];
    FOR(team, TEAMS) parts[team] = quarters[team][head][at];
    return tree(parts);
}

void multiplyKeys(Row key, uint team, uint lane) {
    float chains[HEADS][EACH] = {};
    FOR(i, EACH) {
        let run = team * EACH + i;
        if (RUN * run < DIM) {
            let values = flushedRun(key.read8(RUN * run), DType(KV_TYPE));
            FOR(h, HEADS) chains[h][i] = extend(0, shortened[h][run], values);
        }
    }
    FOR(h, HEADS) quarters[team][h][lane] = tree(chains[h]);
}

void multiplyValues(uint team, uint lane) {
    [loop] for (uint i = 0; i < OWN; i++) {
        float chains[HEADS][RUNS / TEAMS];
        FOR(j, RUNS / TEAMS) {
            let run = team * (RUNS / TEAMS) + j;
            let d = min(lane + i * KEYS, DIM - 1);
            Eight values;
            FOR(key, RUN) values[key] = Elements(a.v, DType(KV_TYPE)).read(valuesAt[RUN * run + key] + d);
            values = flushedRun(values, DType(KV_TYPE));
            FOR(h, HEADS) chains[h][j] = extend(0, weights[h][run], values);
        }
        FOR(h, HEADS) quarters[team][h][lane + i * KEYS] = tree(chains[h]);
    }
}

Partial weigh(uint batch, uint head, int first, Range visible, uint team, uint lane) {
    // A masked key gets zero weight, and its loads are clamped to a visible key. If that key's
    // value is not finite, the result is NaN anyway.
    let wanted = visible.holds(first + int(lane));
    let slot = Slot(batch, head, clamp(first + int(lane), visible.begin, visible.end - 1), visible);
    let mapped = slot.page < a.pages;
    let key = Row(Pool.keys, mapped ? slot.page : 0, slot.kvHead, slot.slot);
    GroupMemoryBarrierWithGroupSync();
    if (team == 0) valuesAt[lane] = key.at;
    multiplyKeys(key, team, lane);
    GroupMemoryBarrierWithGroupSync();

    let own = min(team, HEADS - 1);
    let score = !wanted ? LOWEST : mapped ? tidy(sumOfTeams(own, lane) * a.scale) : NAN;
    scores[team][lane] = score;
    GroupMemoryBarrierWithGroupSync();

    Partial block = { {}, 0, LOWEST };
    FOR(j, KEYS) block.peak = max(block.peak, scores[team][j]);
    let weight = shorten(portableExp2(score - block.peak), DType(KV_TYPE));
    weights[team][lane / RUN][lane % RUN] = wanted ? weight : 0;
    GroupMemoryBarrierWithGroupSync();

    multiplyValues(team, lane);
    float masses[RUNS] = {};
    FOR(run, RUNS) FOR(j, RUN) masses[run] = masses[run] + weights[team][run][j];
    block.mass = tree(masses);
    GroupMemoryBarrierWithGroupSync();
    FOR(i, OWN) block.sums[i] = tidy(sumOfTeams(own, lane + i * KEYS));
    return block;
}

[shader("compute")][numthreads(TEAMS * KEYS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let team = t / KEYS;
    let lane = t % KEYS;
    let blocks = tiles(capacity(), KEYS);
    let splits = SPLITS > 0 ? min(blocks, SPLITS) : 1;
    let workgroup = id.x + a.firstWorkgroup;
    let sharing = a.heads / a.kvHeads;
    let bundles = tiles(sharing, HEADS);
    let among = workgroup / splits % bundles * HEADS + team;
    let writes = team < HEADS && among < sharing;
    let head = workgroup / splits / bundles % a.kvHeads * sharing + min(among, sharing - 1);
    let query = workgroup / splits / bundles / a.kvHeads;
    let row = query * a.heads + head;
    let token = query % a.tokens;
    let batch = query / a.tokens;
    let visible = visibleTo(token, lengthOf(batch));
    let start = visible.begin / KEYS + workgroup % splits;

    if (!MERGE && team < HEADS && start * KEYS < visible.end) {
        let at = wide(batch, a.qStrides.x) + wide(head, a.qStrides.y) + wide(token, a.qStrides.z);
        for (uint d = lane; d < WIDTH; d += KEYS) {
            float value = 0;
            if (d < DIM) value = Elements(a.q, a.type).read(at + d);
            shortened[team][d / RUN][d % RUN] = shorten(value, DType(KV_TYPE));
        }
    }

    Partial all = { {}, 0, LOWEST };
    for (uint index = start; index * KEYS < visible.end; index += splits) {
        let stored = floats(MERGE ? a.q : a.out).from((wide(row, blocks) + index) * (DIM + 2));
        Partial block;
        if (MERGE) {
            FOR(i, OWN) block.sums[i] = stored.read(min(lane + i * KEYS, DIM - 1));
            block.mass = stored.read(DIM);
            block.peak = stored.read(DIM + 1);
        } else {
            block = weigh(batch, head, int(index * KEYS), visible, team, lane);
        }
        if (SPLITS == 0) {
            all.merge(block);
        } else if (writes) {
            FOR(i, OWN) if (lane + i * KEYS < DIM) stored.write(lane + i * KEYS, block.sums[i]);
            if (lane < 2) stored.write(DIM + lane, lane == 0 ? block.mass : block.peak);
        }
    }
    if (SPLITS > 0 || !writes) return;
    let out = Elements(a.out, a.outType).from(wide(row, DIM));
    let normaliser = reciprocal(max(all.mass, 1));
    FOR(i, OWN) if (lane + i * KEYS < DIM) out.write(lane + i * KEYS, tidy(all.sums[i] * normaliser));
}
