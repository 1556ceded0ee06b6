// Linear in the portable arithmetic. x comes from portable_stage.slang.
//
// Each output is split along K into 32 chains (serial partial sums). A thread computes one chain of
// ROWS x EACH outputs, and prefetches its weights AHEAD turns. A team is the 32 threads that share
// those outputs, and a workgroup's teams lie side by side along N.
//
// The rows and columns are those of linear.slang. With one row per tile, (row, expert) pairs need
// no sorting.
#include "linear.slang"
#include "portable_weights.slang"

static const uint WIDTH = THREADS / CHAINS * EACH;
// The number of rows whose chains are reduced in one round.
static const uint AT_ONCE = ROWS * EACH > 16 ? 16 / EACH : ROWS;

groupshared float chains[AT_ONCE * WIDTH][CHAINS + 1];
groupshared float totals[ROWS * WIDTH];

uint rowAt(uint place) { return ROWS == 1 ? place : rowIn(place); }

void addChains(float sums[ROWS][EACH], uint t) {
    FOR(round, ROWS / AT_ONCE) {
        FOR(r, AT_ONCE) FOR(c, EACH) {
            chains[r * WIDTH + t / CHAINS * EACH + c][t % CHAINS] = sums[round * AT_ONCE + r][c];
        }
        GroupMemoryBarrierWithGroupSync();
        if (t < AT_ONCE * WIDTH) {
            float own[CHAINS];
            FOR(i, CHAINS) own[i] = chains[t][i];
            totals[round * AT_ONCE * WIDTH + t] = tree(own);
        }
        GroupMemoryBarrierWithGroupSync();
    }
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    // Workgroups that read the same weights are neighbours, so that the cache serves all but one.
    let workgroup = id.x + a.firstWorkgroup;
    let firstRow = workgroup % tiles(places(), ROWS) * ROWS;
    let firstColumn = workgroup / tiles(places(), ROWS) * WIDTH;
    if (rowAt(firstRow) >= a.rows) return;
    let packed = weightsOf(rowAt(firstRow));
    let groups = packed.groups;
    let last = TURNS * groups - 1;
    uint rows[ROWS];
    FOR(r, ROWS) rows[r] = inputOf(rowAt(firstRow + r));
    Address columns[EACH];
    FOR(c, EACH) columns[c] = packed.row(firstColumn + t / CHAINS * EACH + c);

    Fetched ahead[AHEAD][EACH];
    FOR(u, AHEAD) FOR(c, EACH) ahead[u][c] = Fetched(columns[c], groups, min(t % CHAINS + u * CHAINS, last));
    prepareLevels(t);

    float sums[ROWS][EACH] = {};
    for (uint first = t % CHAINS; first <= last; first += AHEAD * CHAINS) FOR(u, AHEAD) {
        let turn = first + u * CHAINS;
        if (turn <= last) {
            var next = Input.load(a.x.address, rows[0], groups, turn);
            Weights weights[EACH];
            FOR(c, EACH) weights[c] = Weights(ahead[u][c], turn);
            // The branch stops the compiler from delaying these loads until their first use.
            if (turn + AHEAD * CHAINS <= last) {
                FOR(c, EACH) ahead[u][c] = Fetched(columns[c], groups, turn + AHEAD * CHAINS);
            }
            FOR(r, ROWS) {
                let x = next;
                if (r + 1 < ROWS) next = Input.load(a.x.address, rows[(r + 1) % ROWS], groups, turn);
                FOR(c, EACH) sums[r][c] = weights[c].accumulate(sums[r][c], x);
            }
        }
    }

    addChains(sums, t);
    let sides = GATED ? 2 : 1;
    for (uint at = sides * t; at < ROWS * WIDTH; at += sides * THREADS) {
        finish(rowAt(firstRow + at / WIDTH), (firstColumn + at % WIDTH) / sides, totals[at], totals[at + sides - 1]);
    }
}
